"""Create a parameter's state, as floats or 8-bit codes, and refuse what a kernel would overrun."""

import warnings
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from hwoptim import codes, layout
from hwoptim.formats import FORMATS, INT8
from hwoptim.kernels import GroupTensors
from hwoptim.plain.rounding import decode, encode
from hwoptim.rules import LOW_BITS, RULES, Rule

State = MutableMapping[str, Any]
StateDtype = torch.dtype | Literal["int8"] | None
STATE_DTYPES = (None, *layout.DTYPES, INT8.name)

SLOTS_BY_KEY = {slot.key: slot for rule in RULES.values() for slot in rule.slots}
_SLOTS_BY_CODES = {codes.keys_of(key).codes: key for key in SLOTS_BY_KEY}
_CODE_DTYPES = {
    key: getattr(torch, codes.CODE_DTYPES[slot.role]) for key, slot in SLOTS_BY_KEY.items()
}
# Of the tensors that stand for any rule's slots.
CODED_DTYPES = {
    key: dtype
    for slot, code_dtype in _CODE_DTYPES.items()
    for key, dtype in zip(codes.keys_of(slot), (code_dtype, torch.float32), strict=True)
}
_HOST = torch.device("cpu")
_LOW_BITS_FORMATS = dict(LOW_BITS.values())


class Fp16Warning:
    """Warns of fp16 state, once for each optimizer."""

    given = False

    def give_for(self, dtype: torch.dtype) -> None:
        if dtype == torch.float16 and not self.given:
            self.given = True
            warnings.warn(
                "Optimizer state in fp16 underflows for small gradients, and training can diverge "
                "without a NaN. Leave state_dtype out, or pass state_dtype=torch.float32.",
                stacklevel=2,
            )


@dataclass(frozen=True)
class StateSpec:
    """What one group keeps for each of its parameters, and where."""

    rule: Rule
    slots: tuple[str, ...]
    # None leaves it to `dtype_of`.
    dtype: StateDtype
    weight_update: str
    # Whether "step" is in the state, and so in a checkpoint.
    saves_count: bool
    offload: bool
    capturable: bool
    fp16_warning: Fp16Warning

    @cached_property
    def keys(self) -> list[str]:
        """The keys of the tensors that a parameter may have, in the order of a launch's rows."""
        coded = [codes.keys_of(key) for key in self.slots if self.dtype == INT8.name]
        return [*self.slots, *(k.codes for k in coded), *self._low_bits, *(k.scales for k in coded)]

    @property
    def _low_bits(self) -> list[str]:
        return [LOW_BITS[self.weight_update].key] if self.weight_update in LOW_BITS else []

    def is_coded(self, param: Tensor, whole: Tensor) -> bool:
        """Whether its slots are 8-bit codes. A shard's are if those of the `whole` would be."""
        wanted = self.dtype == INT8.name and bool(self.slots) and not hasattr(param, "to_local")
        return wanted and whole.numel() >= codes.SMALLEST_CODED and not param.is_complex()

    def _safe_dtype(self, param: Tensor) -> torch.dtype:
        """Choose the moments' dtype. In fp16 they underflow.

        In bf16 they decay only if rounded stochastically, and AMSGrad's maximum would collect that
        rounding's noise.
        """
        is_noisy = self.weight_update == "stochastic" and "max_exp_avg_sq" not in self.slots
        if param.dtype == torch.bfloat16 and is_noisy and self.dtype is None:
            return param.dtype
        return torch.promote_types(param.dtype, torch.float32)

    def dtype_of(self, key: str, param: Tensor) -> torch.dtype:
        if key in CODED_DTYPES:
            return CODED_DTYPES[key]
        if key not in _LOW_BITS_FORMATS:
            dtype = self.dtype if isinstance(self.dtype, torch.dtype) else self._safe_dtype(param)
        elif (name := _LOW_BITS_FORMATS[key]) == INT8.name:
            return torch.int8
        elif name:
            dtype = torch.promote_types(param.dtype, getattr(torch, FORMATS[name].torch_name))
        else:
            dtype = param.dtype
        return dtype.to_complex() if param.is_complex() and not dtype.is_complex else dtype

    def device_of(self, param: Tensor) -> torch.device:
        return _HOST if self.offload else param.device

    def prepare(self, group: GroupTensors, index: int) -> None:
        """Create a parameter's missing state, and raise if its tensors do not fit together."""
        param = group.params[index]
        assert param.grad is not None
        if param.grad.layout != torch.strided and (self.offload or not self.rule.takes_sparse):
            raise RuntimeError(
                f"{self.rule.class_name} does not support sparse gradients here: "
                "use torch.optim.SparseAdam or hwoptim.RowwiseAdagrad, or make the gradient dense"
            )
        layout.require_storage("parameter", param)
        layout.require_match("gradient", param.grad, param, param.device)
        low_bits = self._low_bits if self.offload or layout.is_narrow(param) else []
        if low_bits and self.weight_update == "master24":
            if param.is_complex():
                raise RuntimeError("master24 is for real weights: give complex ones another group")
            # torch 2.13 shifts a DTensor's bits wrongly. Shards come here as ordinary tensors.
            if hasattr(param, "to_local"):
                raise RuntimeError("master24 cannot step a partial or differentiable DTensor")
        # As in torch, a parameter that needs no state gets no entry.
        state = group.state[param] if self.slots or low_bits else group.state.get(param, {})
        is_coded = self.is_coded(param, group.whole(index))
        convert_slots(state, param, to_codes=is_coded)
        begun = coded_slots(state)
        is_first_step = any(state.get(key) is None and key not in begun for key in self.slots)
        if is_coded:
            _create_codes(state, param, self.slots)
        self._prepare_streams(state, param, low_bits if is_coded else [*self.slots, *low_bits])

        count = group.counts[param]
        if not self.rule.counts_steps and (is_first_step or "step" not in count):
            count["step"] = 0 if is_first_step else 1
        beside = self.capturable or (param.is_cuda and layout.has_address(param))
        _prepare_step(count, self.device_of(param) if beside else _HOST)

    def _prepare_streams(self, state: State, param: Tensor, keys: list[str]) -> None:
        for key in _LOW_BITS_FORMATS:
            # Low bits that are not kept up would later undo the steps in between.
            if key not in keys:
                state.pop(key, None)
        device = self.device_of(param)
        for key in keys:
            dtype = self.dtype_of(key, param)
            if state.get(key) is None:
                if key in self.slots:
                    self.fp16_warning.give_for(dtype)
                state[key] = torch.zeros_like(param, dtype=dtype, device=device)
                if key == LOW_BITS["master"].key:
                    state[key].copy_(param.detach())
                continue
            if state[key].is_sparse:
                # torch makes a slot from a sparse gradient as sparse as that.
                state[key] = state[key].to_dense()
            layout.require_match(key, state[key], param, device)
            if state[key].dtype == dtype:
                continue
            # The model has been cast, or the options have changed.
            if key in _LOW_BITS_FORMATS:
                state[key] = state[key].to(dtype)
            elif self.dtype is None and layout.is_narrow(state[key]):
                state[key] = state[key].to(torch.promote_types(state[key].dtype, dtype))


def _prepare_step(state: State, device: torch.device) -> None:
    step = state.get("step", 0)
    if not isinstance(step, Tensor):
        state["step"] = torch.full((), step, dtype=torch.float32, device=device)
        return
    if step.numel() != 1:
        raise RuntimeError(f"The step count must be one number, not {list(step.shape)}")
    layout.require_storage("step count", step)
    if (step.dtype, step.device) != (torch.float32, device):
        state["step"] = step.to(device, torch.float32)


def coded_slots(state: State) -> list[str]:
    return [slot for key, slot in _SLOTS_BY_CODES.items() if key in state]


def widened(state: State) -> dict[str, Any]:
    """A copy of one parameter's state, with fp32 slots in the place of any codes."""
    wide = dict(state)
    order = _unpacked(wide.pop(codes.ORDER_KEY, 0))
    for key in coded_slots(state):
        coded, scales = map(wide.pop, codes.keys_of(key))
        wide[key] = decode(coded, scales, order)
    return wide


def convert_slots(state: State, param: Tensor, *, to_codes: bool) -> None:
    """Put the slots that exist in the form that is wanted, in the parameter's present layout."""
    order = layout.walking_order(param) if to_codes else None
    if had_codes := coded_slots(state):
        _require_fit(state, param, had_codes)
        if not to_codes or state.get(codes.ORDER_KEY, 0) != _packed(order):
            wide = widened(state)
            state.clear()
            state.update(wide)
    if not to_codes:
        return
    for key, dtype in _CODE_DTYPES.items():
        if state.get(key) is not None:
            values = state[key].to_dense()
            layout.require_match(key, values, param, param.device)
            state.update(zip(codes.keys_of(key), encode(values, dtype, order), strict=True))
        state.pop(key, None)
    state[codes.ORDER_KEY] = _packed(order)


def _packed(order: tuple[int, ...] | None) -> int:
    """Pack an order into a byte for each dimension. Row-major is 0."""
    return int.from_bytes(bytes(dim + 1 for dim in order or ()))


def _unpacked(number: int) -> tuple[int, ...] | None:
    return tuple(byte - 1 for byte in number.to_bytes(-(-number.bit_length() // 8))) or None


def _create_codes(state: State, param: Tensor, slots: Iterable[str]) -> None:
    for keys in map(codes.keys_of, slots):
        if keys.codes not in state:
            state[keys.codes] = torch.zeros_like(param, dtype=CODED_DTYPES[keys.codes])
            blocks = codes.block_count(param.numel())
            state[keys.scales] = param.new_zeros(blocks, dtype=CODED_DTYPES[keys.scales])


def _require_fit(state: State, param: Tensor, slots: Iterable[str]) -> None:
    blocks = codes.block_count(param.numel())
    for keys in map(codes.keys_of, slots):
        layout.require_match(keys.codes, state[keys.codes], param, param.device)
        scales = state.get(keys.scales)
        if scales is None or (scales.shape, scales.device) != ((blocks,), param.device):
            raise RuntimeError(
                f"The {keys.codes} need {blocks} {keys.scales} on {param.device}. Load a "
                "checkpoint of this model, and move all of the state when you move the model."
            )
        layout.require_storage(keys.scales, scales)
        for key in keys:
            if state[key].dtype != CODED_DTYPES[key]:
                raise RuntimeError(
                    f"The {key} are {state[key].dtype}, and must be {CODED_DTYPES[key]}: "
                    "do not cast 8-bit state, or load it through another optimizer"
                )
        state[keys.scales] = scales.resolve_neg().contiguous()
