"""The AdamW rule on SIMD lanes."""

import math
from collections.abc import Callable
from typing import Any

from hwoptim.cpu.lanes import WIDTHS, load, maximum, multiply_add, sqrt, storage_formats, store
from hwoptim.rule import Variant


def specialise(variant: Variant) -> Callable[..., None]:
    """The rule for one mix of dtypes. It closes over plain values only, so Numba can cache it."""
    w_as, g_as, m_as, v_as, *amsgrad_as = storage_formats(variant.dtypes)
    amsgrad, v_max_as = bool(amsgrad_as), [v_as, *amsgrad_as][-1]
    precision, width, unscale = variant.precision, WIDTHS[variant.precision], variant.unscale

    def adamw(streams: Any, count: int, step: float, settings: Any) -> None:
        grad_scale, lr, beta1, beta2 = settings[1], settings[2], settings[3], settings[4]
        eps, weight_decay = settings[5], settings[6]
        maximize, huggingface, correct_bias = settings[7], settings[8], settings[9]

        # Both modes reduce to w * decay - step_size * m / (sqrt(v) + eps): one division.
        c1 = 1 - beta1**step if correct_bias else 1.0
        root_c2 = math.sqrt(1 - beta2**step) if correct_bias else 1.0
        decay = 1 - lr * weight_decay
        step_size = lr * root_c2 / c1
        if huggingface:
            step_size *= decay
        else:
            eps *= root_c2
        grad_weight = beta1 - 1 if maximize else 1 - beta1

        w_at, g_at, m_at, v_at, v_max_at = (
            streams[0],
            streams[1],
            streams[2],
            streams[3],
            streams[4],
        )
        for i in range(0, count, width):
            g = load(g_at, i, g_as, precision)
            if unscale:
                g = g / grad_scale
                store(g_at, i, g_as, g)
            v = multiply_add(g * (1 - beta2), g, load(v_at, i, v_as, precision) * beta2)
            m = multiply_add(load(m_at, i, m_as, precision), beta1, g * grad_weight)
            v_max = maximum(v, load(v_max_at, i, v_max_as, precision)) if amsgrad else v
            w = load(w_at, i, w_as, precision) * decay
            # The root and the division start first, and the moments are rounded while they run.
            w = multiply_add(m / (sqrt(v_max) + eps), -step_size, w)
            store(v_at, i, v_as, v)
            store(m_at, i, m_as, m)
            if amsgrad:
                store(v_max_at, i, v_max_as, v_max)
            store(w_at, i, w_as, w)

    return adamw
