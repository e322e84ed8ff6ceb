"""The frame of `step`, which all of hwoptim's classes share."""

from collections.abc import Callable
from typing import Any

import torch


class SteppingOptimizer(torch.optim.Optimizer):
    def _step_groups(self) -> None:
        raise NotImplementedError

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
            self._step_groups()
        return loss
