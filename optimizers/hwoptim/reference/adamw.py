"""AdamW in float64.

Sources: Loshchilov and Hutter 2019, arXiv:1711.05101; the two modes are `adam_mode` 0 and 1 of ONNX
Runtime's AdamWOptimizer.
"""

import math

import torch
from torch import Tensor


def step(
    w: Tensor,
    g: Tensor,
    slots: list[Tensor],
    number: int,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    mode: str = "pytorch",
    correct_bias: bool = True,
) -> list[Tensor]:
    beta1, beta2 = betas
    m = beta1 * slots[0] + (1 - beta1) * g
    v = beta2 * slots[1] + (1 - beta2) * g * g
    slots = [m, v, torch.maximum(slots[2], v)] if amsgrad else [m, v]
    root = slots[-1].sqrt()
    c1 = 1 - beta1**number if correct_bias else 1.0
    c2 = 1 - beta2**number if correct_bias else 1.0

    if mode == "pytorch":
        w = w - w * lr * weight_decay
        w = w - lr * m / (c1 * (root / math.sqrt(c2) + eps))
    else:
        w = w - (lr * math.sqrt(c2) / c1) * m / (root + eps)
        w = w - lr * weight_decay * w
    return [w, *slots]
