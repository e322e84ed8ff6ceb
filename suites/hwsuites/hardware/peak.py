"""How fast a device multiplies matrices: roughly, at its peak, and under steady load.

The rough rates size other cases, so that a slow precision still finishes.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, Timed, Untimed
from hwbench.timing.clocks import least_seconds, seconds_per_call
from hwbench.timing.sampling import median_with_interval
from hwoptim.formats import FORMATS
from hwsuites.floats import DTYPES
from hwsuites.gemm import products
from hwsuites.gemm.crafted import observed_reduction
from hwsuites.gemm.generations import FP8_FORMATS
from hwsuites.gemm.shapes import SMALLEST_N_AND_K, Shape

# The 16-bit precisions are measured with torch's default switches, where a device has any.
_DTYPE_AND_MODE = {
    "fp64": ("fp64", "strict"),
    "fp32": ("fp32", "strict"),
    "tf32": ("fp32", "tf32"),
    "fp16": ("fp16", "reduced"),
    "bf16": ("bf16", "reduced"),
    "fp16-accumulation": ("fp16", "16-bit-accumulation"),
}
# Those of `mm` and of `linear`. Without 16-bit hardware, one can be ten times as fast as the other.
_LAYOUTS = ("NN", "NT")
_SMALLEST, _LARGEST = 128, 8192
_LONGEST_CALL_S = 0.06
_ROUNDS = 4
_AGREEMENT = 2
_DEEPEST = 1 << 14
_BURSTS, _BURST_S, _REST_S = 7, 0.03, 0.4
_WINDOWS = 60


def _master(layout: str, shape: Shape, device: str) -> products.Product:
    return products.random_product(products.Operation(torch.mm, False, layout), shape, device)


def _best_rates(choices: Sequence[tuple[str, Shape]], dtype: str, device: str) -> list[float]:
    """For each layout and shape, give the FLOP/s of the best of a few calls, which take turns."""

    def product(master: products.Product) -> Callable[[], object]:
        if dtype in FP8_FORMATS:
            return products.quantised(master, dtype, fast=True)
        return master.to(DTYPES[dtype])

    runs = [product(_master(*choice, device)) for choice in choices]
    times = least_seconds(runs, _ROUNDS // 2)
    # No stall explains a call that has twice been this far over the limit.
    if min(times) < _AGREEMENT * _LONGEST_CALL_S:
        times = list(map(min, times, least_seconds(runs, _ROUNDS // 2)))
    return [shape.flops / seconds for (_, shape), seconds in zip(choices, times, strict=True)]


@cache
def largest_square(layout: str, dtype: str, mode: str, device: str) -> tuple[Shape, float]:
    """Find the largest square product that takes a short time, and its rate. It sets the switches.

    Threads that share a core for a moment add a time slice to every call, so that a small product
    looks a hundred times as slow. A rate thus predicts the next size only if the last one bears it
    out. Otherwise that size is tried.
    """
    accelerator_of(device).set_gemm_mode(mode)
    shape = last_shape = Shape(_SMALLEST, _SMALLEST, _SMALLEST)
    last_rate = 0.0
    while True:
        (rate,) = _best_rates([(layout, shape)], dtype, device)
        seconds = shape.flops / rate
        if seconds > _LONGEST_CALL_S:
            return last_shape, rate
        borne_out = last_rate / _AGREEMENT < rate < last_rate * _AGREEMENT
        if shape.m >= _LARGEST or (borne_out and 8 * seconds > _LONGEST_CALL_S):
            return shape, rate
        last_shape, last_rate = shape, rate
        shape = Shape(2 * shape.m, 2 * shape.n, 2 * shape.k)


def peak_product(precision: str, device: str) -> Timed:
    if precision in FP8_FORMATS:
        return _peak_in_fp8(precision, device)
    dtype, mode = _DTYPE_AND_MODE[precision]
    accelerator = accelerator_of(device)
    if mode == "reduced" and not accelerator.has_gemm_mode(mode):
        mode = "strict"
    # The other modes set only CUDA's switches, so one search serves them all on a CPU.
    searched = "strict" if accelerator.is_host and mode != "tf32" else mode
    layout, shape = _fastest(dtype, searched, device)
    accelerator.set_gemm_mode(mode)
    product = _master(layout, shape, device).to(DTYPES[dtype])
    details = products.described(shape, layout=layout)

    def check() -> dict[str, float]:
        errors = products.Reference(product).judge(product(), mode)
        details["precision"] = observed_reduction(product).precision(dtype)
        if precision != dtype:
            details["effect"] = "no effect" if details["precision"] == dtype else "changes results"
        return {name: errors[name] for name in ("rel_error", "max_error_ulp")}

    return Timed(run=product, check=check, flops=shape.flops, details=details)


def _peak_in_fp8(precision: str, device: str) -> Timed:
    """Multiply with a scale per tensor and fast accumulation, in the one layout that fp8 has."""
    products.require_fp8_units(device)
    shape, _ = largest_square("NT", precision, "strict", device)
    master = _master("NT", shape, device)
    product = products.quantised(master, precision, fast=True)
    details = products.described(shape, layout="NT") | product.details | {"precision": precision}
    check = partial(products.Fp8Reference(master, product).judge, product)
    return Timed(run=product, check=check, flops=shape.flops, details=details)


@cache
def _fastest(dtype: str, mode: str, device: str) -> tuple[str, Shape]:
    squares = {layout: largest_square(layout, dtype, mode, device) for layout in _LAYOUTS}
    best = max(rate for _, rate in squares.values())
    choices = [(layout, shape) for layout, (shape, rate) in squares.items() if rate > best / 3]
    accelerator = accelerator_of(device)
    if accelerator.is_host and FORMATS[dtype].is_narrow:
        # A CPU's plain loops for narrow formats are at their best on long dot products.
        choices += [(layout, _deep(square)) for layout, square in choices]
    accelerator.set_gemm_mode(mode)
    rates = _best_rates(choices, dtype, device)
    return choices[rates.index(max(rates))]


def _deep(square: Shape) -> Shape:
    side = max(SMALLEST_N_AND_K, square.m // 8)
    return Shape(side, side, min(_DEEPEST, square.m**3 // side**2))


def burst_and_soak(case: Case) -> Untimed:
    peak = peak_product(case["precision"], case.device)
    curves: dict[str, list[float]] = {}

    def check() -> dict[str, float]:
        peak.check()
        metrics, found = measure_pace(peak.run, peak.flops / 1e12, case["seconds"])
        curves.update(found)
        return metrics

    return Untimed(check=check, details=peak.details, curves=curves, steady_s=case["seconds"] / 2)


def measure_pace(
    run: Callable[[], object], tflop: float, seconds: float
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Time bursts and then a load, whose second half gives the sustained rate."""
    bursts = []
    for _ in range(_BURSTS):
        time.sleep(_REST_S)
        # It wakes the threads, or the clocks.
        seconds_per_call(run, 0)
        bursts.append(tflop / seconds_per_call(run, _BURST_S))

    began, ends, rates = time.perf_counter(), [0.0], []
    while ends[-1] < seconds:
        rates.append(tflop / seconds_per_call(run, seconds / _WINDOWS))
        ends.append(time.perf_counter() - began)
    burst, steady = median_with_interval(bursts), median_with_interval(rates[len(rates) // 2 :])
    metrics = {
        "burst_tflop_per_s": burst.median,
        "sustained_tflop_per_s": steady.median,
        "sustained_pct": 100 * steady.median / burst.median,
        # The two were not interleaved, so the range runs between their intervals' far ends.
        "sustained_low_pct": 100 * steady.low / burst.high,
        "sustained_high_pct": 100 * steady.high / burst.low,
    }
    curves = {"burst_tflop_per_s": bursts, "seconds": ends[1:], "tflop_per_s": rates}
    return metrics, {name: [float(f"{v:.5g}") for v in values] for name, values in curves.items()}
