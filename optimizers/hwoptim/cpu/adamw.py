"""The AdamW rule on SIMD lanes."""

import math
from typing import Any

from hwoptim.cpu.compiling import inlined
from hwoptim.cpu.lanes import maximum, multiply_add, sqrt


@inlined
def prepare(
    step: float,
    grad_factor: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    huggingface: float,
    correct_bias: float,
) -> tuple[float, ...]:
    """Both modes reduce to w * decay - step_size * m / (sqrt(v) + eps): one division."""
    c1 = 1 - beta1**step if correct_bias else 1.0
    root_c2 = math.sqrt(1 - beta2**step) if correct_bias else 1.0
    decay = 1 - lr * weight_decay
    step_size = lr * root_c2 / c1
    if huggingface:
        step_size *= decay
    else:
        eps *= root_c2
    square_weight = (1 - beta2) * grad_factor * grad_factor
    return decay, step_size, beta1, (1 - beta1) * grad_factor, beta2, square_weight, eps


@inlined
def update(_w: Any, g: Any, slots: Any, factors: tuple[float, ...]) -> tuple[Any, Any]:
    _, _, beta1, grad_weight, beta2, square_weight, eps = factors
    v = multiply_add(g * square_weight, g, slots[1] * beta2)
    m = multiply_add(slots[0], beta1, g * grad_weight)
    v_max = maximum(v, slots[-1]) if len(slots) == 3 else v
    return m / (sqrt(v_max) + eps), (m, v, v_max)
