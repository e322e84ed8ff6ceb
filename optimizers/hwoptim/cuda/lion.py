"""The Lion rule on Triton tiles."""

import triton
import triton.language as tl


@triton.jit
def prepare(
    _step: tl.tensor,
    grad_factor: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    weight_decay: tl.tensor,
) -> tl.tuple:
    decay = 1 - lr * weight_decay
    return decay, lr, beta1, (1 - beta1) * grad_factor, beta2, (1 - beta2) * grad_factor


@triton.jit
def update(_w: tl.tensor, g: tl.tensor, slots: tl.tuple, factors: tl.tuple) -> tl.tuple:
    _decay, _lr, beta1, direction_weight, beta2, grad_weight = factors
    mixed = tl.fma(slots[0], beta1, g * direction_weight)
    direction = (mixed > 0).to(g.dtype) - (mixed < 0).to(g.dtype)
    return direction, (tl.fma(slots[0], beta2, g * grad_weight),)
