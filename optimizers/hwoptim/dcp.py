"""Load all of an optimizer's state through `torch.distributed.checkpoint`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from hwoptim import coded_state, shards

__all__ = ["LoadPlanner"]


class LoadPlanner(DefaultLoadPlanner):
    """Reads what the checkpoint holds of an optimizer, whatever the new one's options are.

    torch's planner reads only the keys that the new optimizer has, in that optimizer's dtypes.
    With this one, `set_state_dict` does all that `load_state_dict` does. For the rest, such as
    the model, a missing key is an error as usual.
    """

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        assert metadata is not None
        entries: Any = metadata.state_dict_metadata
        _reshape_optimizers(state_dict, unflatten_state_dict(entries, metadata.planner_data))
        super().set_up_planner(state_dict, metadata, is_coordinator)


def _reshape_optimizers(own: dict[str, Any], saved: dict[str, Any]) -> None:
    if "param_groups" in own and "param_groups" in saved:
        if any(type(name) is int for group in own["param_groups"] for name in group["params"]):
            raise ValueError("LoadPlanner needs the parameters' names: use get_state_dict()")
        own["param_groups"] = _room_for(saved["param_groups"], own["param_groups"])
        states = own["state"]
        own["state"] = {name: {} for name in states} | {
            name: _room_for_state(state, states.get(name, {}))
            for name, state in saved.get("state", {}).items()
        }
    elif any(str(key).startswith("param_groups.") for key in own):
        for key in saved.keys() - own.keys():
            if key.startswith("state.") and isinstance(saved[key], TensorStorageMetadata):
                raise ValueError(
                    f"The checkpoint's {key} would be dropped, as its keys are flattened and the "
                    "optimizer has other state: give the optimizer the options of the saved one"
                )
    else:
        for key in own.keys() & saved.keys():
            if isinstance(own[key], dict) and isinstance(saved[key], dict):
                _reshape_optimizers(own[key], saved[key])


def _room_for_state(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Codes are read whole, as their blocks run through the whole tensor."""
    sharded = next(filter(shards.is_sharded, own.values()), None)
    state = {
        key: _room_for(entry, own.get(key), None if key in coded_state.DTYPES else sharded)
        for key, entry in saved.items()
    }
    # Nothing is read into these. They stop an optimizer of torch's, as `coded_state.marked` does.
    return {slot: {} for slot in coded_state.coded_slots(saved)} | state


def _room_for(saved: Any, own: Any, sharded: Tensor | None = None) -> Any:
    """A tensor to read each saved one into, the optimizer's own if it fits, and None for values."""
    if isinstance(saved, dict):
        return {key: _room_for(entry, (own or {}).get(key)) for key, entry in saved.items()}
    if isinstance(saved, list):
        owns = dict(enumerate(own or ()))
        return [_room_for(entry, owns.get(index)) for index, entry in enumerate(saved)]
    if not isinstance(saved, TensorStorageMetadata):
        return None
    size, dtype = saved.size, saved.properties.dtype
    if isinstance(own, Tensor) and (own.shape, own.dtype) == (size, dtype):
        return own
    if sharded is not None and sharded.shape == size:
        return torch.empty_like(sharded, dtype=dtype)
    return torch.empty(size, dtype=dtype, device="cpu")
