"""The loops over one span of a tensor: a rule's update, and the sum of the gradient's squares.

A rule has `prepare(settings, step)`, whose factors begin with the decay and the step size, and
`update(g, moments, count, factors)`, which returns the direction and the new moments. `moments`
always has three entries, of which the first `count` mean something.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from numba import float64, int64

from hwoptim import noise
from hwoptim.cpu.compiling import inlined
from hwoptim.cpu.lanes import WIDTHS, multiply_add, sum_of, where_equal
from hwoptim.cpu.memory import pointer_to
from hwoptim.cpu.storage import load, noise_at, rounded, storage_formats, store
from hwoptim.cpu.walker import FIRST, POSITION, SUM_AT
from hwoptim.rule import GRAD, JUST_UNDER, MOMENTS, PARAM, Variant
from hwoptim.settings import GRAD_SCALE, NOISE_KEY

# Then the sum moves to float64, before fp32's rounding adds up.
_SUMMED_IN_LANES = 1 << 13

inlined(noise.mix)
step_key = inlined(noise.step_key)


def update_loop(variant: Variant) -> Callable[..., None]:
    """It closes over plain values and plain functions only, so Numba can cache it."""
    rule = import_module(f"hwoptim.cpu.{variant.rule}")
    prepare, update = rule.prepare, rule.update
    formats, count = storage_formats(variant.dtypes), variant.moments
    w_as, g_as, companion_as = formats[PARAM], formats[GRAD], formats[-1]
    m0_as, m1_as, m2_as = (formats[MOMENTS + min(index, count - 1)] for index in range(3))
    precision, width, unscale = variant.precision, WIDTHS[variant.precision], variant.unscale
    kahan, master = variant.weight_update == "kahan", variant.weight_update == "master"
    rounding = "stochastic" if variant.weight_update == "stochastic" else "nearest"

    def loop(span: Any, length: int, step: float, settings: Any) -> None:
        factors, grad_scale = prepare(settings, step), settings[GRAD_SCALE]
        w_at, g_at, companion_at = span[PARAM], span[GRAD], span[MOMENTS + count]
        m0_at, m1_at, m2_at = span[MOMENTS], span[MOMENTS + 1], span[MOMENTS + 2]
        key, first = step_key(int64(settings[NOISE_KEY]), span[POSITION], int64(step)), span[FIRST]

        for i in range(0, length, width):
            bits = noise_at(key, first + i, precision)
            g = load(g_at, i, g_as, precision)
            if unscale:
                g = g / grad_scale
                store(g_at, i, g_as, g, "nearest", bits)
            m0 = load(m0_at, i, m0_as, precision)
            m1 = load(m1_at, i, m1_as, precision) if count > 1 else m0
            m2 = load(m2_at, i, m2_as, precision) if count > 2 else m0
            direction, moments = update(g, (m0, m1, m2), count, factors)

            old = stored = load(w_at, i, w_as, precision)
            if master:
                wide = load(companion_at, i, companion_as, precision)
                old = where_equal(rounded(wide, w_as), stored, wide, stored)
            if kahan:
                rest = load(companion_at, i, companion_as, precision)
                nearest = rounded(multiply_add(rest, JUST_UNDER, stored), w_as)
                old = where_equal(nearest, stored, stored + rest, stored)
            # A root or a division starts first, and the moments are rounded while it runs.
            w = multiply_add(direction, -factors[1], old * factors[0])
            if count > 1:
                store(m1_at, i, m1_as, moments[1], rounding, bits)
            store(m0_at, i, m0_as, moments[0], rounding, bits)
            if count > 2:
                store(m2_at, i, m2_as, moments[2], rounding, bits)
            if master:
                store(companion_at, i, companion_as, w, "nearest", bits)
            if kahan:
                # Without an update, a tie must not move the weight. An infinity has no remainder.
                whole, w = w, where_equal(w, old, stored, w)
                rest = whole - rounded(w, w_as)
                rest = where_equal(rest - rest, 0.0, rest, 0.0)
                store(companion_at, i, companion_as, rest, "nearest", bits)
            store(w_at, i, w_as, w, rounding, bits)

    return loop


def squares_loop(dtype: str) -> Callable[..., None]:
    (g_as,) = storage_formats([dtype])
    precision = "float64" if dtype == "float64" else "float32"
    width = WIDTHS[precision]

    def loop(span: Any, length: int, _step: float, settings: Any) -> None:
        unscaling = 1 / settings[GRAD_SCALE]
        for start in range(0, length, _SUMMED_IN_LANES):
            g = load(span[GRAD], start, g_as, precision) * unscaling
            total = g * g
            for i in range(start + width, min(start + _SUMMED_IN_LANES, length), width):
                g = load(span[GRAD], i, g_as, precision) * unscaling
                total = multiply_add(g, g, total)
            pointer_to(float64, span[SUM_AT])[0] += sum_of(total)

    return loop
