"""A suite file's `[thresholds.BENCHMARK]` tables."""

from typing import Any

from hwbench.errors import InputError, choose, quote
from hwbench.planning.protocol import REGISTRY, Benchmark
from hwbench.store.schema import Thresholds

_EXAMPLE = "as in [thresholds.BENCHMARK] and then median_ms = 8"


def to_thresholds(tables: Any) -> Thresholds:
    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise InputError(f"thresholds need a table for each benchmark, {_EXAMPLE}")
    thresholds: Thresholds = {}
    for given, table in tables.items():
        name = choose(given, REGISTRY, "benchmark in [thresholds]")
        benchmark = REGISTRY[name]
        own = thresholds.setdefault(benchmark.name, {})
        for key, percent in table.items():
            metric = choose(key, _metrics_with_a_direction(benchmark), f"metric of {name}")
            if metric in own:
                raise InputError(f"the threshold of {name}'s {metric} is given twice: keep one")
            if type(percent) not in (int, float) or not percent >= 0:
                raise InputError(
                    f"the threshold of {name}'s {metric} must be a percentage of 0 or more, "
                    f"{_EXAMPLE}; not {quote(percent)}"
                )
            own[metric] = float(percent)
    return thresholds


def _metrics_with_a_direction(benchmark: Benchmark) -> list[str]:
    declared = [name for name, spec in benchmark.specs.items() if spec.better != "neither"]
    return ["median_ms", "wall_ms", "peak_extra_bytes", *declared]
