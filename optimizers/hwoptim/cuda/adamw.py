"""The AdamW rule on Triton tiles."""

import triton
import triton.language as tl

from hwoptim.cuda.tiles import divide, load, sqrt, store


@triton.jit
def prepare(settings: tl.tensor, step: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """Work out in float64 the factors of w * decay - step_size * m / (sqrt(v) + eps)."""
    grad_scale, lr = tl.load(settings + 1), tl.load(settings + 2)
    beta1, beta2 = tl.load(settings + 3), tl.load(settings + 4)
    eps, weight_decay = tl.load(settings + 5), tl.load(settings + 6)
    maximize = tl.load(settings + 7) != 0
    huggingface = tl.load(settings + 8) != 0
    correct_bias = tl.load(settings + 9)

    c1 = 1 - correct_bias * tl.exp(step * tl.log(beta1))
    root_c2 = tl.sqrt(1 - correct_bias * tl.exp(step * tl.log(beta2)))
    decay = 1 - lr * weight_decay
    step_size = lr * root_c2 / c1
    return (
        grad_scale.to(PRECISION),
        beta1.to(PRECISION),
        tl.where(maximize, beta1 - 1, 1 - beta1).to(PRECISION),
        beta2.to(PRECISION),
        (1 - beta2).to(PRECISION),
        tl.where(huggingface, eps, eps * root_c2).to(PRECISION),
        decay.to(PRECISION),
        tl.where(huggingface, step_size * decay, step_size).to(PRECISION),
    )


@triton.jit
def update(
    streams: tl.tuple,
    offsets: tl.tensor,
    mask: tl.tensor,
    factors: tl.tuple,
    DTYPES: tl.constexpr,
    PRECISION: tl.constexpr,
    UNSCALE: tl.constexpr,
) -> None:
    grad_scale, beta1, grad_weight, beta2, square_weight, eps, decay, step_size = factors
    # All loads come first: the compiler cannot move one above a store that might alias it.
    w = load(streams[0], offsets, mask, DTYPES[0], PRECISION)
    g = load(streams[1], offsets, mask, DTYPES[1], PRECISION)
    m = load(streams[2], offsets, mask, DTYPES[2], PRECISION)
    v = load(streams[3], offsets, mask, DTYPES[3], PRECISION)
    if len(DTYPES) == 5:
        v_max = load(streams[4], offsets, mask, DTYPES[4], PRECISION)

    if UNSCALE:
        g = divide(g, grad_scale)
        store(streams[1], offsets, mask, DTYPES[1], g)
    # Explicit FMAs leave the compiler no choice, so whole tiles and tails round alike.
    m = tl.fma(m, beta1, g * grad_weight)
    v = tl.fma(g * square_weight, g, v * beta2)
    store(streams[2], offsets, mask, DTYPES[2], m)
    store(streams[3], offsets, mask, DTYPES[3], v)
    if len(DTYPES) == 5:
        v = tl.where((v > v_max) | (v != v), v, v_max)  # NaN wins, as in torch.
        store(streams[4], offsets, mask, DTYPES[4], v)
    w = tl.fma(divide(m, sqrt(v) + eps), -step_size, w * decay)
    store(streams[0], offsets, mask, DTYPES[0], w)
