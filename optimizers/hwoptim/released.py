"""Stand-ins that refuse what comes too late, once `backward()` has stepped a parameter."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from hwoptim.callers import frames_in

_ATEN = torch.ops.aten
_CHECKPOINT = "torch.utils.checkpoint"
# Operations that read none of a weight's values.
_BY_SHAPE_ALONE = re.compile(r"^new|_like$|_as$|^to$")

ACCUMULATED = (
    "With release_gradients a parameter got a second gradient before step(), but gradients cannot "
    "be accumulated: call step() after each backward(), checkpoint with use_reentrant=False, or "
    "turn release_gradients off"
)
SCALED = (
    "release_gradients cannot go with GradScaler, and backward() has already stepped by scaled "
    "gradients: start again in bf16 or fp32, or turn it off"
)
_USED = (
    "With release_gradients, backward() has already stepped by this gradient and freed it, so it "
    "cannot be clipped, changed or read, but for its 2-norm. Leave that out (give Trainer "
    "max_grad_norm=0), or turn release_gradients off"
)


class FreedGradient(Tensor):
    """What `.grad` holds until `step()`. Were it None, clipping would pass over it in silence.

    It has no memory, but knows its norm, which trainers log.
    """

    _norm: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, norm: Tensor) -> "FreedGradient":
        self = cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self._norm = norm
        return self

    @classmethod
    def of(cls, grad: Tensor) -> "FreedGradient":
        values = grad.coalesce().values() if grad.is_sparse else grad
        return cls(grad, torch.linalg.vector_norm(values))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a gradient of shape {list(self.shape)} that release_gradients has freed>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        first, *rest = args
        if func in (_ATEN.detach.default, _ATEN.alias.default):
            return cls(first, first._norm)
        if func is _ATEN.linalg_vector_norm.default and rest in ([], [2], [2, None]):
            norm: Tensor = first._norm.to((kwargs or {}).get("dtype"), copy=True)
            return norm
        # Trainer finds the norm by clipping at infinity.
        clip = next(frames_in("torch.nn.utils.clip_grad"), None)
        if func is _ATEN.mul_.Tensor and clip and clip.f_locals.get("max_norm") == math.inf:
            return first  # type: ignore[no-any-return]
        if any(frames_in("torch.amp.grad_scaler")):
            raise RuntimeError(SCALED)
        is_in_backward = torch._C._current_graph_task_id() >= 0
        adds = func.overloadpacket in (_ATEN.add_, _ATEN.add)
        raise RuntimeError(ACCUMULATED if is_in_backward and adds else _USED)


class SteppedParameter(nn.Parameter):
    """A parameter's class from its step to the end of that backward pass.

    Autograd makes the step wait for every use that it knows of. It does not know of a detached
    one in a checkpointed region, which would be computed again from the new weight.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        innermost = next(frames_in(_CHECKPOINT, "torch.autograd.graph"), None)
        is_recomputed = innermost and innermost.f_globals["__name__"] == _CHECKPOINT
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            is_detached = isinstance(result, Tensor) and not result.requires_grad
            if is_recomputed and is_detached and not _BY_SHAPE_ALONE.search(func.__name__):
                raise RuntimeError(
                    "With release_gradients, backward() has already stepped a weight that a "
                    "checkpointed region uses detached: pass the region a clone of it, or turn "
                    "release_gradients off"
                )
        return result
