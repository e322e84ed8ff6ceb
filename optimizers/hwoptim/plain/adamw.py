"""The AdamW rule in torch operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hwoptim.plain.elements import Update


def update(
    _w: Tensor,
    g: Tensor,
    slots: Sequence[Tensor],
    step: Any,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    weight_decay: Any,
    huggingface: bool,
    correct_bias: bool,
) -> Update:
    m, v, *v_max = slots
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    slots = [m, v, *(torch.maximum(largest, v) for largest in v_max)]

    c1 = 1 - beta1**step if correct_bias else 1.0
    root_c2 = (1 - beta2**step) ** 0.5 if correct_bias else 1.0
    decay = 1 - lr * weight_decay
    step_size = lr * root_c2 / c1
    if huggingface:
        step_size = step_size * decay
    else:
        eps = eps * root_c2
    return Update(decay, step_size, m / (slots[-1].sqrt() + eps), slots)
