"""The frame of `step`, which all of hwoptim's classes share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class SteppingOptimizer(torch.optim.Optimizer):
    _told_to_unscale: bool | None = None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler leaves the unscaling and the skip to `step`.

        Trainers then refuse to clip, or miss a skipped step, so it is off as in torch unless it is
        asked for or needed: GradScaler itself refuses to unscale fp16 gradients.
        """
        if self._told_to_unscale is not None:
            return self._told_to_unscale
        params = (param for group in self.param_groups for param in group["params"])
        return self._asks_to_unscale() or any(map(_has_fp16_gradients, params))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._told_to_unscale = value

    def _asks_to_unscale(self) -> bool:
        return False

    def _step_groups(self) -> None:
        raise NotImplementedError

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Not `torch.set_grad_enabled`, whose four Python calls show in a small step.
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(bool(self.defaults.get("differentiable")))
        try:
            self._step_groups()
        finally:
            torch._C._set_grad_enabled(was_enabled)
        return loss

    @staticmethod
    def profile_hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` in this, to run its hooks and to name it for a profiler.

        Naming it costs as much as all the rest of a small step, so that is left out while there
        is neither a hook nor a profiler.
        """
        observed = torch.optim.Optimizer.profile_hook_step(step)

        @wraps(step)
        def wrapper(self: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            is_observed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or _global_optimizer_pre_hooks
                or _global_optimizer_post_hooks
                or torch.compiler.is_compiling()
                or torch.autograd.profiler._is_profiler_enabled
                or torch._C._autograd._profiler_enabled()
            )
            return (observed if is_observed else step)(self, *args, **kwargs)

        return wrapper


def _has_fp16_gradients(param: torch.Tensor) -> bool:
    if param.dtype != torch.float16:
        return False
    if param.grad is not None:
        return param.grad.dtype == torch.float16
    return param.requires_grad and param.grad_dtype in (torch.float16, None)
