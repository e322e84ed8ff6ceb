"""Findings on what each precision is good for."""

from collections.abc import Iterator

from hwbench.analysis.cells import percent, rate_with_spread, ratio
from hwbench.analysis.findings.finding import Finding
from hwbench.analysis.latest import DeviceResults, Result

# Rates as ratios to fp32. Hardware that has fp64 gives it a half, and what only tolerates it 1/32.
_TRAP_BELOW = {"fp64": 1 / 8}
_NARROW_TRAP_BELOW = 2 / 3
_WORTHWHILE_FROM = 1.2


def describe(device: DeviceResults) -> Iterator[Finding]:
    for result in device.passed("peak_gemm"):
        yield _precision(result).based_on(result)
    for result in device.passed("sustained"):
        yield _pace(result).based_on(result)


def _precision(result: Result) -> Finding:
    name, speedup = result.case.variant, result.number("speedup")
    if result.has_no_effect:
        return Finding(f"{name} has no effect on this device: the results are unchanged.")
    peak = f"{name} peaks at {rate_with_spread(result, 'tflop_per_s', 'TFLOP/s')}"
    if result.is_base or not speedup > 0:
        return Finding(f"{peak}.")
    if speedup < _TRAP_BELOW.get(name, _NARROW_TRAP_BELOW):
        remedy = (
            "Avoid it" if name == "fp64" else "Store in it, but multiply large matrices in fp32"
        )
        slower = f"{1 / speedup:.1f}x slower than fp32, even in its best layout"
        return Finding(f"{peak}. It is a trap: {slower}. {remedy}.", warning=True)
    compared = f"{peak}, {ratio(speedup)}x fp32"
    if name in ("fp16", "bf16") and speedup < _WORTHWHILE_FROM:
        return Finding(f"{compared}. It is storage-only: it saves memory, and no arithmetic.")
    return Finding(f"{compared}.")


def _pace(result: Result) -> Finding:
    kept, low, high = (result.number(f"sustained{part}_pct") for part in ("", "_low", "_high"))
    text = (
        f"Under {result.values.get('seconds')} s of load, {result.case.variant} keeps "
        f"{percent(kept)} of its burst rate ({low:.0f}–{high:.0f}%)"
    )
    if low > 100:
        return Finding(f"{text}. The bursts were the slower, so they cannot show a slowdown.")
    if not high < 100:
        return Finding(f"{text}, so no slowdown shows.")
    cause = result.values.get("throttle_reasons", "none")
    return Finding(f"{text}." if cause == "none" else f"{text}, held back by: {cause}.")
