"""What a checkpoint needs beyond torch's own saving and loading."""

import sys
from typing import Any

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hwoptim import coded_state, codes, layout, options
from hwoptim.callers import frames_in
from hwoptim.formats import INT8
from hwoptim.rules import Rule
from hwoptim.shards import local_of

Group = dict[str, Any]

_DCP = "torch.distributed.checkpoint"
_DTYPE_OPTIONS = ("state_dtype", "ns_dtype")
_SPELT_DTYPES = {str(dtype): dtype for dtype in options.STATE_DTYPES}
# Marks a saved group whose slots are not in the dtype that its options give, as when the model
# was cast after the first step. Loading converts the slots of any other group, as torch does.
_AS_SAVED = "keep_state_dtypes"


def saved_group(group: Group, *, has_other_dtypes: bool) -> Group:
    """torch.distributed.checkpoint takes only tensors and plain values."""
    group = group | {name: str(group[name]) for name in _DTYPE_OPTIONS if group.get(name)}
    return group | {_AS_SAVED: True} if has_other_dtypes else group


def marked(states: dict[Any, Any], *, counts_steps: bool) -> dict[Any, Any]:
    """With `coded_state.marked` states, where torch would not otherwise miss their moments.

    Its Adam does miss them, except through torch.distributed. A new optimizer's zeros are left
    unmarked, as torch.distributed would ask the checkpoint that it loads into them for the marks.
    """
    callers = list(frames_in(f"{_DCP}.state_dict", f"{_DCP}.state_dict_saver"))
    if counts_steps and not callers:
        return states
    coded = {k: s for k, s in states.items() if isinstance(s, dict) and coded_state.coded_slots(s)}
    every = (s[codes.keys_of(k).codes] for s in coded.values() for k in coded_state.coded_slots(s))
    # A `Template` cannot follow copies.
    is_copied = any(getattr(own.f_locals.get("info"), "cpu_offload", False) for own in callers)
    if not (is_copied or any(map(Tensor.any, every))):
        return states
    return states | {key: coded_state.marked(state) for key, state in coded.items()}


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
        for value in (v for own in states if isinstance(own, dict) for v in own.values()):
            if memory := _memory_of(value):
                self._versions[memory] = local_of(value)._version

    @staticmethod
    def is_being_loaded() -> bool:
        """With `full_state_dict`, torch asks for `state_dict` again just before it loads one."""
        callers = (own.f_code.co_name for own in frames_in(f"{_DCP}.state_dict"))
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
                raise ValueError(coded_state.OTHER_FORM)

    def _is_unwritten(self, value: Any) -> bool:
        memory = _memory_of(value)
        return memory in self._versions and self._versions[memory] == local_of(value)._version


def _values_read_anew(group: Group) -> Group:
    """Those that any checkpoint of its class has, and that a load makes new objects of."""
    names = "params", "lr", "weight_decay", "momentum", "eps"
    return {name: group[name] for name in names if isinstance(group.get(name), float | list)}


def _memory_of(value: Any) -> Any:
    """What a tensor and its detached twins have in common, without keeping them alive."""
    local = local_of(value)
    has_memory = isinstance(local, Tensor) and layout.is_stream(local) and local.numel()
    return (
        StorageWeakRef(local.untyped_storage()) if has_memory and not local.is_inference() else None
    )


def widened(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Without 8-bit state, and without the option that would ask for it again."""
    groups = [
        {key: value for key, value in group.items() if key != "state_dtype" or value != INT8.name}
        for group in checkpoint["param_groups"]
    ]
    states = {key: coded_state.widened(state) for key, state in checkpoint["state"].items()}
    return checkpoint | {"param_groups": groups, "state": states}


def loaded_group(saved: Group, own_options: Group) -> tuple[Group, bool]:
    """The group, with the options that it lacks; and whether its slots keep their dtypes."""
    group = own_options | saved
    asks_for_a_dtype = group.get("state_dtype") != saved.get("state_dtype")
    as_saved = bool(group.pop(_AS_SAVED, False)) and not asks_for_a_dtype
    for name in _DTYPE_OPTIONS:
        if (spelt := group.get(name)) in _SPELT_DTYPES:
            group[name] = _SPELT_DTYPES[spelt]
    return group, as_saved
