"""What a checkpoint needs beyond torch's own saving and loading."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hwoptim import codes, layout
from hwoptim.formats import INT8
from hwoptim.rules import Rule
from hwoptim.shards import is_sharded, local_of, local_part, spread_like
from hwoptim.state import CODED_DTYPES, SLOTS_BY_KEY, STATE_DTYPES, coded_slots, widened
from hwoptim.stepping import Group, frames_in

_DCP = "torch.distributed.checkpoint"
_DTYPE_OPTIONS = ("state_dtype", "ns_dtype")
_MOMENTS = {*SLOTS_BY_KEY, *CODED_DTYPES}
_SPELT_DTYPES = {str(dtype): dtype for dtype in STATE_DTYPES}
# Marks a saved group whose slots are not in the dtype that its options give, as when the model
# was cast after the first step. Loading converts the slots of any other group, as torch does.
_AS_SAVED = "keep_state_dtypes"
_OTHER_FORM = (
    "This checkpoint has its moments in another form than the optimizer, as when only one of them "
    "has 8-bit state or is sharded, and so they were not loaded. Give dcp.load "
    "planner=hwoptim.dcp.LoadPlanner(), and keys that are not flattened"
)


def saved_group(group: Group, *, has_other_dtypes: bool) -> Group:
    """Spell out its dtypes, as torch.distributed.checkpoint takes only tensors and plain values."""
    group = group | {name: str(group[name]) for name in _DTYPE_OPTIONS if group.get(name)}
    return group | {_AS_SAVED: True} if has_other_dtypes else group


def marked(states: dict[Any, Any], *, counts_steps: bool) -> dict[Any, Any]:
    """Put a number under the key of each slot that is coded.

    It stops a reader that knows no codes, and would take a missing moment for a first step. torch's
    Adam needs no mark, except through torch.distributed. A new optimizer's zeros are left unmarked,
    as torch.distributed would ask the checkpoint that it loads into them for the marks.
    """
    callers = list(frames_in(f"{_DCP}.state_dict", f"{_DCP}.state_dict_saver"))
    if counts_steps and not callers:
        return states
    coded = {k: s for k, s in states.items() if isinstance(s, dict) and coded_slots(s)}
    every = (s[codes.keys_of(k).codes] for s in coded.values() for k in coded_slots(s))
    # A `Template` cannot follow copies.
    is_copied = any(getattr(call.f_locals.get("info"), "cpu_offload", False) for call in callers)
    if not (is_copied or any(map(Tensor.any, every))):
        return states
    return states | {k: dict.fromkeys(coded_slots(s), 0) | s for k, s in coded.items()}


class Template:
    """What `state_dict` last gave out, which `dcp.load` may then fill in place.

    With `allow_partial_load` that passes over moments which are saved in another form, and says
    nothing. They then come back unwritten, in a group whose values have all been read anew.
    """

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._values = list(map(_values_read_anew, checkpoint["param_groups"]))
        self._versions: dict[StorageWeakRef, int] = {}
        # Nothing else fills one, and most programs never import it.
        states = checkpoint["state"].values() if _DCP in sys.modules else ()
        for value in (v for state in states if isinstance(state, dict) for v in state.values()):
            if memory := _memory_of(value):
                self._versions[memory] = local_of(value)._version

    @staticmethod
    def is_being_loaded() -> bool:
        """Whether torch asks for `state_dict` before it loads one, as with `full_state_dict`."""
        callers = (call.f_code.co_name for call in frames_in(f"{_DCP}.state_dict"))
        return "_load_optim_state_dict" in callers

    def require_filled(self, index: int, group: Group, states: list[Group], rule: Rule) -> None:
        given = self._values[index] if index < len(self._values) else {}
        if not given or any(group.get(name) is value for name, value in given.items()):
            return
        keys = [key for slot in rule.slots for key in (slot.key, codes.keys_of(slot.key).codes)]
        for state in states:
            moments = [state[key] for key in keys if isinstance(state.get(key), Tensor)]
            # Nor was its step count read if the checkpoint lacks the parameter.
            is_saved = not (rule.counts_steps and self._is_unwritten(state.get("step")))
            may_be_coded = moments and moments[0].numel() >= codes.SMALLEST_CODED
            if is_saved and may_be_coded and all(map(self._is_unwritten, moments)):
                raise ValueError(_OTHER_FORM)

    def _is_unwritten(self, value: Any) -> bool:
        memory = _memory_of(value)
        return memory in self._versions and self._versions[memory] == local_of(value)._version


def _values_read_anew(group: Group) -> Group:
    """The values that any checkpoint of its class has, and that a load makes new objects of."""
    names = "params", "lr", "weight_decay", "momentum", "eps"
    return {name: group[name] for name in names if isinstance(group.get(name), float | list)}


def _memory_of(value: Any) -> Any:
    """What a tensor and its detached twins have in common, without keeping them alive."""
    local = local_of(value)
    has_memory = isinstance(local, Tensor) and layout.is_stream(local) and local.numel()
    return (
        StorageWeakRef(local.untyped_storage()) if has_memory and not local.is_inference() else None
    )


def for_torch(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Widen 8-bit state, and drop the option that would ask for it again."""
    groups = [
        {key: value for key, value in group.items() if key != "state_dtype" or value != INT8.name}
        for group in checkpoint["param_groups"]
    ]
    states = {key: widened(state) for key, state in checkpoint["state"].items()}
    return checkpoint | {"param_groups": groups, "state": states}


def loaded_group(saved: Group, chosen: Group) -> tuple[Group, bool]:
    """The group, with the options that it lacks; and whether its slots keep their dtypes."""
    # This one decides what the caller's loop may do, and so is not the checkpoint's to set.
    group = chosen | {key: value for key, value in saved.items() if key != "release_gradients"}
    asks_for_a_dtype = group.get("state_dtype") != saved.get("state_dtype")
    as_saved = bool(group.pop(_AS_SAVED, False)) and not asks_for_a_dtype
    for name in _DTYPE_OPTIONS:
        if (spelt := group.get(name)) in _SPELT_DTYPES:
            group[name] = _SPELT_DTYPES[spelt]
    return group, as_saved


def saved_state(state: Any) -> Any:
    """One parameter's state, for a checkpoint that any number of ranks can load.

    The blocks of 8-bit state begin anew in each shard, so it is saved as the fp32 values that it
    stands for. In the same shards, those give the same codes again.
    """
    if not isinstance(state, dict) or state.keys().isdisjoint(CODED_DTYPES):
        return state
    wholes = [value for key, value in state.items() if key in CODED_DTYPES and is_sharded(value)]
    if not wholes:
        return state
    local = widened({k: local_of(v) for k, v in state.items()})
    return {
        key: state.get(key) if key in state else spread_like(wholes[0], value)
        for key, value in local.items()
    }


def loaded_state(state: dict[str, Any], param: Any, keys: Sequence[str]) -> dict[str, Any]:
    """One parameter's state from a checkpoint, with what was saved whole cut into its shards."""
    state = dict(state)
    _require_one_form(state)
    if not is_sharded(param) or any(is_sharded(state.get(key)) for key in CODED_DTYPES):
        return state
    state = widened(state)
    for key in keys:
        if type(value := state.get(key)) is Tensor and value.shape == param.shape:
            state[key] = spread_like(param, local_part(value, param))
    return state


def _require_one_form(state: Group) -> None:
    """Drop the marks. torch.distributed fills in keys from the new optimizer's, so check them."""
    coded = coded_slots(state)
    for key in coded:
        if not isinstance(state.get(key), Tensor):
            state.pop(key, None)
    given = (value for key, value in state.items() if key in _MOMENTS and value is not None)
    if state.keys() & coded or not all(isinstance(value, Tensor) for value in given):
        raise ValueError(_OTHER_FORM)
