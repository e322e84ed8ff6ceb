"""The SGD rule on Triton tiles."""

import triton
import triton.language as tl


@triton.jit
def prepare(
    step: tl.tensor,
    grad_factor: tl.tensor,
    lr: tl.tensor,
    momentum: tl.tensor,
    dampening: tl.tensor,
    weight_decay: tl.tensor,
    nesterov: tl.tensor,
) -> tl.tuple:
    one = tl.full((), 1, tl.float64)
    grad_weight = tl.where(step == 1, one, 1 - dampening)
    return one, lr, grad_factor, weight_decay, momentum, grad_weight, nesterov


@triton.jit
def update(w: tl.tensor, g: tl.tensor, slots: tl.tuple, factors: tl.tuple) -> tl.tuple:
    _decay, _lr, grad_factor, weight_decay, momentum, grad_weight, nesterov = factors
    # Without decay, an infinite weight must not reach the buffer as 0 x infinity.
    g = tl.where(weight_decay != 0, tl.fma(w, weight_decay, g * grad_factor), g * grad_factor)
    direction, b = g, g
    if len(slots) == 1:
        b = tl.fma(slots[0], momentum, g * grad_weight)
        direction = tl.where(nesterov != 0, tl.fma(b, momentum, g), b)
    return direction, (b,)
