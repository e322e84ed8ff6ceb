"""Line the devices' results up, so that only like cases share a row."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hwbench.analysis.cells import launch_microseconds
from hwbench.analysis.latest import DeviceResults, Result
from hwbench.analysis.page.details import case_name
from hwbench.grouping import grouped

# Some benchmarks size their work to the device, so times cannot be compared, and rates can.
# The first that a case has counts: its metric, its unit of work, and how many of that it means.
_RATES = (
    ("params_per_s", "param", 1.0),
    ("lookups_per_s", "index", 1.0),
    ("samples_per_s", "sample", 1.0),
    ("elements_per_s", "value", 1.0),
    ("sustained_tflop_per_s", "FLOP", 1e12),
    ("tflop_per_s", "FLOP", 1e12),
    ("gb_per_s", "B", 1e9),
)
# Its result is a ratio within one device, on work that it does not declare.
_WITHOUT_A_RATE = ("denormals",)
# These count threads on a CPU, and on a GPU blocks of threads, or all of the card.
_UNLIKE_ON_A_CPU = ("working_set", "bandwidth_scaling")


class _Rate(NamedTuple):
    per_second: float
    unit: str


class _Likeness(NamedTuple):
    case: Hashable
    unit: str
    # What else two results must share, in words.
    conditions: str


def like_cases(devices: Sequence[DeviceResults]) -> list[dict[str, Any]]:
    """A row for each case that some device has timed. Its `cells` are in the devices' order."""
    timed = [{_likeness(r, d): r for r in d.results if _rate(r).per_second > 0} for d in devices]
    untimed = [{_case(r): r for r in d.results if _lack(r)} for d in devices]
    examples = {likeness: result for own in timed for likeness, result in own.items()}
    namesakes = Counter(map(_name, examples.values()))
    by_benchmark = grouped(examples.items(), lambda pair: pair[1].record.benchmark)
    return [
        {
            "benchmark": example.record.benchmark,
            "name": f"{case_name(example)} [{like.conditions}]"
            if namesakes[_name(example)] > 1
            else case_name(example),
            "precision": example.precision,
            "unit": like.unit,
            "cells": [
                _cell(own.get(like) or failed.get(like.case))
                for own, failed in zip(timed, untimed, strict=True)
            ],
        }
        for pairs in by_benchmark.values()
        for like, example in pairs
    ]


def _case(result: Result) -> Hashable:
    variant = frozenset(x for x in result.record.axes.items() if x[0] in result.case.compared)
    return result.record.method_version, result.group, variant


def _likeness(result: Result, device: DeviceResults) -> _Likeness:
    conditions = [f"method {result.record.method_version}"]
    if digest := result.values.get("data_digest"):
        conditions.append(f"data {digest}")
    if result.built_in in _UNLIKE_ON_A_CPU:
        conditions.append("CPU" if device.is_cpu else "GPU")
    if not result.measured:
        conditions.append(result.record.provenance)
    return _Likeness(_case(result), _rate(result).unit, ", ".join(conditions))


def _name(result: Result) -> tuple[str, str]:
    return result.record.benchmark, case_name(result)


def _lack(result: Result) -> str:
    """Why a case that was tried has nothing to compare, if so."""
    if result.record.status != "ok":
        return result.record.status
    # A device that ignores a precision's switch would show fp32's rate under tf32's name.
    is_a_switch = result.built_in == "peak_gemm" or result.precision == "tf32"
    return "no effect" if is_a_switch and result.has_no_effect else ""


def _rate(result: Result) -> _Rate:
    """NaN for a case that has no speed."""
    if (
        _lack(result)
        or "emulated" in result.record.provenance
        or result.built_in in _WITHOUT_A_RATE
    ):
        return _Rate(math.nan, "")
    if result.built_in == "launch_latency":
        return _Rate(1e6 / (launch_microseconds(result) or math.nan), "launch")
    for metric, unit, factor in _RATES:
        if metric in result.record.metrics:
            return _Rate(result.number(metric) * factor, unit)
    return _Rate(1e3 / (result.number("median_ms") or math.nan), "call")


def _cell(result: Result | None) -> dict[str, Any] | None:
    if result is None:
        return None
    rate = _rate(result).per_second
    if "energy_per_step_j" in result.record.metrics:
        joules = result.number("energy_per_step_j") or math.nan
        per_joule = rate * result.number("median_ms") / 1e3 / joules
    else:
        per_joule = rate / (result.number("power_w") or math.nan)
    # An unreliable reading stays in the result's details, and out of every comparison.
    reliable = result.values.get("power_reliable") is not False
    numbers = {
        "rate": rate,
        "ceiling": result.number("ceiling_pct"),
        "per_joule": per_joule if reliable else math.nan,
    }
    known = {name: value for name, value in numbers.items() if 0 < value < math.inf}
    return known | {"result": result.id, "lack": _lack(result)}
