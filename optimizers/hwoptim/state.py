"""Create a parameter's state, and refuse what would take a kernel outside its tensors."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwoptim import layout
from hwoptim.rule import COMPANIONS

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class StateSpec:
    """What one group keeps for each of its parameters, and where."""

    moments: Sequence[str]
    # None for the parameter's.
    dtype: torch.dtype | None
    weight_update: str
    offload: bool
    capturable: bool

    @property
    def keys(self) -> list[str]:
        """Of the tensors that have the parameter's shape."""
        companion = COMPANIONS.get(self.weight_update)
        return [*self.moments, companion] if companion else [*self.moments]

    def dtype_of(self, key: str, param: Tensor) -> torch.dtype:
        if key == COMPANIONS["kahan"]:
            return param.dtype
        is_master = key == COMPANIONS["master"]
        wide = torch.promote_types(param.dtype, torch.float32)
        dtype = wide if is_master else self.dtype or (wide if self.offload else param.dtype)
        return dtype.to_complex() if param.is_complex() and not dtype.is_complex else dtype

    def device_of(self, param: Tensor) -> torch.device:
        return _HOST if self.offload else param.device

    def prepare(self, state: MutableMapping[str, Any], param: Tensor) -> None:
        assert param.grad is not None
        keys = self.keys if self.offload or layout.is_16_bit(param) else self.moments
        for key in COMPANIONS.values():
            # One that is not kept up would later undo the steps in between.
            if key not in keys:
                state.pop(key, None)
        layout.require_match("parameter", param, param, param.device)
        layout.require_match("gradient", param.grad, param, param.device)
        device = self.device_of(param)
        for key in keys:
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=self.dtype_of(key, param), device=device)
                if key == COMPANIONS["master"]:
                    state[key].copy_(param.detach())
            layout.require_match(key, state[key], param, device)
            if key in COMPANIONS.values() and state[key].dtype != self.dtype_of(key, param):
                # The model has been cast, and the old dtype may not hold its new values.
                state[key] = state[key].to(self.dtype_of(key, param))

        beside = self.capturable or (param.is_cuda and layout.has_address(param))
        _prepare_step(state, device if beside else _HOST)


def _prepare_step(state: MutableMapping[str, Any], device: torch.device) -> None:
    step = state.get("step", 0)
    if not isinstance(step, Tensor):
        state["step"] = torch.full((), step, dtype=torch.float32, device=device)
        return
    if step.numel() != 1:
        raise RuntimeError(f"The step count must be one number, not {list(step.shape)}")
    layout.require_storage("step count", step)
    if (step.dtype, step.device) != (torch.float32, device):
        state["step"] = step.to(device, torch.float32)
