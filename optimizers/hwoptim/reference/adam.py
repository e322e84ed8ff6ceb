"""Adam in float64. Source: Kingma and Ba 2015, arXiv:1412.6980, algorithm 1, with L2 decay."""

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
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    decoupled_weight_decay: bool = False,
) -> list[Tensor]:
    beta1, beta2 = betas
    if decoupled_weight_decay:
        w = w - lr * weight_decay * w
    else:
        g = g + weight_decay * w
    m = beta1 * slots[0] + (1 - beta1) * g
    v = beta2 * slots[1] + (1 - beta2) * g * g
    slots = [m, v, torch.maximum(slots[2], v)] if amsgrad else [m, v]
    m_hat, v_hat = m / (1 - beta1**number), slots[-1] / (1 - beta2**number)
    return [w - lr * m_hat / (v_hat.sqrt() + eps), *slots]
