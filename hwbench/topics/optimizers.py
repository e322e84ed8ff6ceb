"""Optimizer steps, on the device and offloaded: their figures, and the fastest on a card."""

import re
from collections.abc import Iterator
from typing import Any

from hwbench.grouping import grouped
from hwbench.results import cells
from hwbench.results.result import DeviceResults, Result
from hwbench.results.topic import FrameRow, Topic, frame_row
from hwbench.store.schema import Declaration
from hwbench.topics import common

STEP_METRICS = common.STATE_SIZE | common.ERRORS
OFFLOAD_METRICS = common.REL_ERROR

_TIME = ("median_ms", "median_low_ms", "median_high_ms")
_SPEEDUP = ("speedup", "speedup_low", "speedup_high")
_SLOWDOWN = ("slowdown", "slowdown_low", "slowdown_high")


def _optimizer_steps(device: DeviceResults) -> Iterator[FrameRow]:
    """`sweep` marks the size sweep's single tensors."""
    rates = "gb_per_s", "ceiling_gb_per_s", "ceiling_pct"
    numbers = ("params", *_TIME, *rates, *_SPEEDUP, *_SLOWDOWN)
    seen = set()
    for result in common.measured_cold(device, "optimizer"):
        row = frame_row(result, ("optimizer", "shapes", "dtype", "impl", "baseline"), numbers)
        # For fp32 weights, "param" and "fp32" state are the same thing.
        state = common.state_dtype(result)
        key = row["optimizer"], row["shapes"], row["dtype"], state, row["impl"]
        if key not in seen:
            seen.add(key)
            sweep = bool(re.fullmatch(r"flat-\d+[kmg]", str(row["shapes"])))
            yield row | {"state": state, "peer": result.record.peer, "sweep": sweep}


def _fastest_steps(device: DeviceResults) -> dict[str, Any] | None:
    """On the largest model, for each precision. Speed alone cannot choose between precisions."""
    steps = [
        result
        for result in common.measured_cold(device, "optimizer")
        if result.number("median_ms") > 0
        and common.state_dtype(result) == result.values.get("dtype")
    ]
    models = grouped(steps, lambda r: (str(r.values.get("optimizer")), str(r.values.get("shapes"))))
    if not models:
        return None

    def preference(model: tuple[str, str]) -> tuple[bool, bool, float]:
        params = models[model][0].number("params")
        return model[0] == "adamw", not model[1].startswith("flat-"), params if params > 0 else 0

    optimizer, shapes = chosen = max(models, key=preference)
    by_dtype = grouped(models[chosen], common.state_dtype)
    fastest = [min(own, key=lambda r: r.number("median_ms")) for own in by_dtype.values()]
    return {"optimizer": optimizer, "shapes": shapes, "rows": list(map(_step, fastest))}


def _step(result: Result) -> dict[str, Any]:
    # Other work slows some kernels far more than others, and a card has no room to say so.
    has_rival = result.number("speedup") > 0 and not (result.is_base or result.disturbed)
    gain = f"{cells.speedup(result).text} {result.values.get('baseline')}"
    return {
        "dtype": common.state_dtype(result),
        "impl": result.case.variant,
        "ms": result.number("median_ms"),
        "gain": gain if has_rival else "",
        "results": [result.id],
    }


TOPIC = Topic(
    benchmarks={
        "optimizer": Declaration(STEP_METRICS | common.RATIOS, inputs=("distribution",)),
        "offload": Declaration(OFFLOAD_METRICS, depends_on_host=True),
    },
    reserved=["optimizer"],
    view="optimizers",
    columns=[common.SLOWDOWN],
    # A step declares its operations only for the roofline.
    hidden=["tflop_per_s"],
    frames={"steps": _optimizer_steps},
    card={"steps": _fastest_steps},
)
