"""The loops over one span of a tensor: a rule's update, and the sum of the gradient's squares."""

from collections.abc import Callable
from typing import Any

from numba import float64, int64, types

from hwoptim import kernels
from hwoptim.codes import BLOCK
from hwoptim.cpu import codes, rules
from hwoptim.cpu.callbacks import inlined, target_has
from hwoptim.cpu.lanes import WIDTHS, multiply_add, sum_of, where_equal
from hwoptim.cpu.memory import gather, pointer_to, stack
from hwoptim.cpu.storage import (
    SLOTLESS_AHEAD,
    WIDE_AHEAD,
    load,
    load_each,
    noise_at,
    rounded,
    storage_formats,
    store,
    store_each,
)
from hwoptim.cpu.tile import TILE, TILE_BYTES, WEIGHT_ROW, WHOLE_ROW, held, hold
from hwoptim.cpu.weights import joined, store_weights
from hwoptim.kernels import (
    GRAD,
    GRAD_FACTOR,
    GRAD_SCALE,
    JUST_UNDER,
    NOISE_KEY,
    PARAM,
    SLOTS,
    Variant,
)

# Each is `loop(span, element count, step number, settings)`. A span has an address for each stream;
# then the index of its first element, its tensor's position in the group, and the address of a
# float64 that belongs to its chunk.
MAX_STREAMS = 9
FIRST, POSITION, SUM_AT = range(MAX_STREAMS, MAX_STREAMS + 3)
LOOP_SIGNATURE = types.void(types.CPointer(int64), int64, float64, types.CPointer(float64))

# Then the sum moves to float64, before fp32's rounding adds up.
_SUMMED_IN_LANES = 1 << 13

inlined(kernels.mix)
step_key = inlined(kernels.step_key)


def update_loop(variant: Variant) -> Callable[..., None]:
    """Build a variant's loop. It closes over plain values and functions, so Numba can cache it."""
    prepare = getattr(rules, f"prepare_{variant.rule}")
    update = getattr(rules, f"update_{variant.rule}")
    settings_at = tuple(range(GRAD_FACTOR, variant.setting_count))
    formats = storage_formats(variant.dtypes[: variant.first_scales])
    low_row = SLOTS + variant.slots
    w_as, g_as, low_as = formats[PARAM], formats[GRAD], formats[-1]
    slot_rows, slots_as = tuple(range(SLOTS, low_row)), " ".join(formats[SLOTS:low_row])
    precision, width, unscale = variant.precision, WIDTHS[variant.precision], variant.unscale
    how, coded = variant.weight_update, variant.coded
    kahan, master, master24 = how == "kahan", how == "master", how == "master24"
    scale_rows = tuple(range(variant.first_scales, len(variant.dtypes)))
    ahead = WIDE_AHEAD if variant.slots else SLOTLESS_AHEAD
    # With AVX-512's registers Kahan summation fits one loop, which takes fewer instructions.
    tiled = coded or (kahan and not target_has("avx512f"))
    rounds_later = tiled and variant.itemsizes[PARAM] == 2

    def loop(span: Any, length: int, step: float, settings: Any) -> None:
        factors, grad_scale = prepare(step, gather(settings, settings_at)), settings[GRAD_SCALE]
        w_at, g_at, low_at = span[PARAM], span[GRAD], span[low_row]
        slots_at = gather(span, slot_rows)
        key, first = step_key(int64(settings[NOISE_KEY]), span[POSITION], int64(step)), span[FIRST]
        tile = stack(TILE_BYTES)
        if coded:
            scales_at = gather(span, scale_rows)

        stop = 0
        while stop < length:
            start, stop = stop, stop + TILE if tiled and stop + TILE < length else length
            if coded:
                for i in range(start, stop, BLOCK):
                    codes.clear_payloads(scales_at, i)
            for i in range(start, stop, width):
                bits = noise_at(key, first + i, precision)
                g = load(g_at, i, g_as, precision, ahead)
                if unscale:
                    g = g / grad_scale
                    store(g_at, i, g_as, g, "nearest", bits)
                if coded:
                    slots = codes.decode_each(slots_at, scales_at, i, slots_as, precision, w_as)
                else:
                    slots = load_each(slots_at, i, slots_as, precision)
                old = stored = load(w_at, i, w_as, precision, ahead)
                if master:
                    wide = load(low_at, i, low_as, precision, ahead)
                    old = where_equal(rounded(wide, w_as, "nearest"), stored, wide, stored)
                if kahan:
                    rest = load(low_at, i, low_as, precision, ahead)
                    nearest = rounded(multiply_add(rest, JUST_UNDER, stored), w_as, "clear")
                    old = where_equal(nearest, stored, stored + rest, stored)
                if master24:
                    old = joined(stored, low_at, i, w_as)
                direction, new_slots = update(old, g, slots, factors)
                # A root or a division starts first, and the slots are rounded while it runs.
                whole = w = multiply_add(direction, -factors[1], old * factors[0])
                if coded:
                    codes.hold_each(tile, i, slots_as, new_slots)
                else:
                    store_each(slots_at, i, slots_as, new_slots, how, bits)
                if master:
                    store(low_at, i, low_as, w, "nearest", bits)
                if kahan:
                    # Without an update, a tie must not move the weight.
                    w = where_equal(w, old, stored, w)
                if rounds_later:
                    hold(tile, WEIGHT_ROW, i, w)
                    if kahan:
                        hold(tile, WHOLE_ROW, i, whole)
                else:
                    store_weights(w_at, low_at, i, w_as, low_as, how, w, whole, bits)
            if coded:
                for i in range(start, stop, BLOCK):
                    codes.scale_each(tile, scales_at, i, slots_as)
            if tiled:
                for i in range(start, stop, width):
                    bits = noise_at(key, first + i, precision)
                    if rounds_later:
                        w, whole = (
                            held(tile, WEIGHT_ROW, i, precision),
                            held(tile, WHOLE_ROW, i, precision),
                        )
                        store_weights(w_at, low_at, i, w_as, low_as, how, w, whole, bits)
                    if coded:
                        codes.encode_each(tile, slots_at, i, slots_as, bits, w_as)

    return loop


def squares_loop(dtype: str) -> Callable[..., None]:
    (g_as,) = storage_formats([dtype])
    precision = "float64" if dtype == "float64" else "float32"
    width = WIDTHS[precision]

    def loop(span: Any, length: int, _step: float, settings: Any) -> None:
        unscaling = 1 / settings[GRAD_SCALE]
        for start in range(0, length, _SUMMED_IN_LANES):
            g = load(span[GRAD], start, g_as, precision, WIDE_AHEAD) * unscaling
            total = g * g
            for i in range(start + width, min(start + _SUMMED_IN_LANES, length), width):
                g = load(span[GRAD], i, g_as, precision, WIDE_AHEAD) * unscaling
                total = multiply_add(g, g, total)
            pointer_to(float64, span[SUM_AT])[0] += sum_of(total)

    return loop
