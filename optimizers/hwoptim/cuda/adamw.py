"""The AdamW rule on Triton tiles."""

import triton
import triton.language as tl

from hwoptim.cuda.tiles import divide, sqrt


@triton.jit
def prepare(
    step: tl.tensor,
    grad_factor: tl.tensor,
    lr: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    eps: tl.tensor,
    weight_decay: tl.tensor,
    huggingface: tl.tensor,
    correct_bias: tl.tensor,
) -> tl.tuple:
    """Both modes reduce to w * decay - step_size * m / (sqrt(v) + eps)."""
    c1 = 1 - correct_bias * tl.exp(step * tl.log(beta1))
    root_c2 = tl.sqrt(1 - correct_bias * tl.exp(step * tl.log(beta2)))
    decay = 1 - lr * weight_decay
    step_size = lr * root_c2 / c1
    return (
        decay,
        tl.where(huggingface != 0, step_size * decay, step_size),
        beta1,
        (1 - beta1) * grad_factor,
        beta2,
        (1 - beta2) * grad_factor * grad_factor,
        tl.where(huggingface != 0, eps, eps * root_c2),
    )


@triton.jit
def update(_w: tl.tensor, g: tl.tensor, slots: tl.tuple, factors: tl.tuple) -> tl.tuple:
    _decay, _step_size, beta1, grad_weight, beta2, square_weight, eps = factors
    # Explicit FMAs leave the compiler no choice, so whole tiles and tails round alike.
    m = tl.fma(slots[0], beta1, g * grad_weight)
    v = tl.fma(g * square_weight, g, slots[1] * beta2)
    largest = v
    if len(slots) == 3:
        largest = tl.where((v > slots[2]) | (v != v), v, slots[2])  # NaN wins, as in torch.
    return divide(m, sqrt(largest) + eps), (m, v, largest)
