"""AdamW on one parameter, in torch operations that autograd and CUDA graphs can record."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hwoptim.settings import AdamWSettings


def apply_adamw(tensors: Sequence[Tensor], settings: AdamWSettings, unscale: bool) -> None:
    """Update one column of tensors with the fused kernels' arithmetic, up to FMA rounding."""
    *streams, step = tensors
    found_inf, grad_scale, lr, beta1, beta2, eps, weight_decay = (
        _beside(scalar, step) for scalar in settings[:7]
    )
    if not isinstance(found_inf, Tensor) and found_inf:
        return

    def write(target: Tensor, value: Tensor) -> None:
        if target.is_complex():
            value = torch.view_as_complex(value.contiguous())
        if isinstance(found_inf, Tensor):
            value = torch.where(found_inf != 0, target, value)
        target.copy_(value)

    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in streams]
    wide = any(tensor.dtype == torch.float64 for tensor in real)
    precision = torch.float64 if wide else torch.float32
    # Autograd saves its inputs, which the writes below would otherwise overwrite.
    w, g, m, v, *v_max = (t.to(precision, copy=torch.is_grad_enabled()) for t in real)

    if unscale:
        g = g / grad_scale
        write(streams[1], g)
    m = beta1 * m + (1 - beta1) * (-g if settings.maximize else g)
    v = beta2 * v + (1 - beta2) * g * g
    moments = [m, v, *(torch.maximum(largest, v) for largest in v_max)]

    count = _beside(step, step) + 1
    c1 = 1 - beta1**count if settings.correct_bias else 1.0
    root_c2 = (1 - beta2**count) ** 0.5 if settings.correct_bias else 1.0
    decay = 1 - lr * weight_decay
    step_size = lr * root_c2 / c1
    if settings.huggingface:
        step_size = step_size * decay
    else:
        eps = eps * root_c2

    write(streams[0], w * decay - step_size * (m / (moments[-1].sqrt() + eps)))
    for target, moment in zip(streams[2:], moments, strict=True):
        write(target, moment)
    write(step, step + 1)


def _beside(scalar: Any, step: Tensor) -> Any:
    """A scalar in float64: a tensor if reading it would stall a GPU or escape a trace."""
    if not isinstance(scalar, Tensor):
        return scalar
    if scalar.is_cuda and step.is_cuda:
        return scalar.reshape(()).to(step.device, torch.float64)
    recorded = scalar.requires_grad or torch._C._len_torch_dispatch_stack()
    return scalar.reshape(()).double() if recorded else scalar.item()
