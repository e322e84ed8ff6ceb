"""The fastest matrix product that torch has on a device, in each precision."""

from functools import cache

from hwbench.hardware.features import is_rocm
from hwbench.planning.protocol import Timed
from hwbench.store.schema import AxisValue
from hwsuites.floats import DTYPES
from hwsuites.gemm.accuracy import Reference
from hwsuites.gemm.cases import arithmetic_of
from hwsuites.gemm.modes import set_mode
from hwsuites.gemm.operands import DISTRIBUTION, random_product
from hwsuites.gemm.pilot import best_rates, largest_square, plain_product
from hwsuites.gemm.probe import probe_reduction
from hwsuites.gemm.shapes import SMALLEST_N_AND_K, Shape

# The 16-bit precisions have torch's default switches. ROCm has none, and only the one mode.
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
_DEEPEST = 1 << 14


def peak_product(precision: str, device: str) -> Timed:
    dtype, mode = _DTYPE_AND_MODE[precision]
    if is_rocm(device) and mode == "reduced":
        mode = "strict"
    layout, shape = _fastest(dtype, mode, device)
    set_mode(mode, device)
    product = random_product(plain_product(layout), shape, device).to(DTYPES[dtype])
    details: dict[str, AxisValue] = {"m": shape.m, "n": shape.n, "k": shape.k, "layout": layout}
    details["distribution"] = DISTRIBUTION

    def check() -> dict[str, float]:
        errors = Reference(product).judge(product(), mode)
        details["precision"] = arithmetic_of(dtype, probe_reduction(product))
        if precision != dtype:
            details["effect"] = "no effect" if details["precision"] == dtype else "changes results"
        return {name: errors[name] for name in ("rel_error", "max_error_ulp")}

    return Timed(run=product, check=check, flops=shape.flops, details=details)


@cache
def _fastest(dtype: str, mode: str, device: str) -> tuple[str, Shape]:
    squares = {layout: largest_square(layout, dtype, mode, device) for layout in _LAYOUTS}
    best = max(rate for _, rate in squares.values())
    choices = [(layout, shape) for layout, (shape, rate) in squares.items() if rate > best / 3]
    if device == "cpu" and dtype in ("fp16", "bf16"):
        # A CPU's plain loops for 16 bits are at their best on long dot products.
        choices += [(layout, _deep(square)) for layout, square in choices]
    set_mode(mode, device)
    rates = best_rates(choices, dtype, device)
    return choices[rates.index(max(rates))]


def _deep(square: Shape) -> Shape:
    side = max(SMALLEST_N_AND_K, square.m // 8)
    return Shape(side, side, min(_DEEPEST, square.m**3 // side**2))
