"""The Adam rule on Triton tiles: AdamW's, on a gradient that the decay has joined."""

import triton
import triton.language as tl

from hwoptim.cuda import adamw


@triton.jit
def prepare(
    step: tl.tensor,
    grad_factor: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    l2_decay: tl.tensor,
    decoupled_decay: tl.tensor,
) -> tl.tuple:
    one, zero = tl.full((), 1, tl.float64), tl.zeros((), tl.float64)
    shared = adamw.prepare(step, one, lr, beta1, beta2, eps, decoupled_decay, zero, one)
    return shared + (grad_factor, l2_decay)


@triton.jit
def update(w: tl.tensor, g: tl.tensor, slots: tl.tuple, factors: tl.tuple) -> tl.tuple:
    grad_factor, l2_decay = factors[7], factors[8]
    # Without decay, an infinite weight must not reach the moments as 0 x infinity.
    g = tl.where(l2_decay != 0, tl.fma(w, l2_decay, g * grad_factor), g * grad_factor)
    return adamw.update(w, g, slots, factors[:7])
