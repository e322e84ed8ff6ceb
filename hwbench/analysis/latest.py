"""Each device's newest results."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hwbench.grouping import grouped
from hwbench.store.frame import to_row
from hwbench.store.schema import OUT_OF_BUDGET, Device, PlannedCase, Record, Run


@dataclass(frozen=True)
class Result:
    case: PlannedCase
    record: Record
    # The case as a row of the export: axes, metrics and details by name.
    values: dict[str, Any]
    # Equal for cases that are sampled together, in any run.
    group: Hashable
    label: str

    @cached_property
    def id(self) -> str:
        """The same on every page that shows this run, so that a link to it lasts."""
        return short_hash(self.values["run_id"], self.record.benchmark, self.record.axes)

    def number(self, name: str) -> float:
        """NaN for one that is missing or not finite, so that every comparison with it is false."""
        value = self.values.get(name)
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else math.nan

    @property
    def built_in(self) -> str | None:
        return self.record.usual_name

    @property
    def measured(self) -> bool:
        return bool(self.values["provenance"] == "measured")

    @property
    def is_base(self) -> bool:
        return bool(self.values.get("baseline") == self.case.variant)

    @property
    def disturbed(self) -> bool:
        return self.record.disturbed

    @property
    def has_no_effect(self) -> bool:
        """Whether the device ignored its switch."""
        return self.values.get("effect") == "no effect"

    @property
    def precision(self) -> str:
        """The one that was asked for, or "" for a case without one."""
        axes = self.record.axes
        if axes.get("mode") == "tf32":
            return "tf32"
        recipe = str(axes.get("recipe", "")).partition("-")[0]
        return str(axes.get("precision", axes.get("dtype", recipe)))

    @property
    def state_dtype(self) -> str:
        state = self.record.axes.get("state_dtype", "")
        return str(self.record.axes.get("dtype", state) if state == "param" else state)


@dataclass(frozen=True)
class DeviceResults:
    name: str
    # The newest run, and the older ones that still supply a group; oldest first.
    runs: list[Run]
    results: list[Result]

    @property
    def hardware(self) -> Device:
        """As the newest run describes it."""
        return self.runs[-1].header.device

    @property
    def details(self) -> dict[str, Any]:
        return self.hardware.details

    @property
    def is_cpu(self) -> bool:
        return self.hardware.spec == "cpu"

    def passed(self, benchmark: str) -> list[Result]:
        wanted = benchmark, "ok"
        return [r for r in self.results if (r.built_in, r.record.status) == wanted]


def short_hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


def ids_of(results: Iterable[Result]) -> list[str]:
    return [result.id for result in results]


def latest_by_device(runs: Sequence[Run]) -> list[DeviceResults]:
    """`runs` is oldest first. A group comes whole from one run, so its times and ratios agree.

    The devices are in order of name, so that another run changes neither that order nor the
    colours that follow from it.
    """
    by_device = grouped(runs, lambda run: run.header.device.identity)
    alike = Counter(device_class for device_class, _ in by_device)
    devices = [
        _latest(f"{name} #{identity[:6]}" if alike[name] > 1 else name, own)
        for (name, identity), own in by_device.items()
    ]
    return sorted(devices, key=lambda device: device.name)


def _latest(name: str, runs: list[Run]) -> DeviceResults:
    groups: dict[object, list[Result]] = {}
    for run in runs:
        newer: dict[object, list[Result]] = {}
        planned = {case.key: case for case in run.header.plan.cases}
        for record in run.in_plan_order():
            if record.reason != OUT_OF_BUDGET:
                result = _result(run, record, planned.get(record.key))
                # An emulation is not sampled with its group, and so does not replace it.
                emulated = record.axes.get("impl") == "emulated"
                # A training run is evidence, which a narrower run of its group must not erase.
                alone = result.case.variant if result.built_in == "convergence" else emulated
                newer.setdefault((result.group, alone), []).append(result)
        for key, group in newer.items():
            if key not in groups or any(result.record.status != "skipped" for result in group):
                groups[key] = group
    results = [result for group in groups.values() for result in group]
    used = {result.values["run_id"] for result in results} | {runs[-1].header.run_id}
    return DeviceResults(name, [run for run in runs if run.header.run_id in used], results)


def _result(run: Run, record: Record, planned: PlannedCase | None) -> Result:
    plan = run.header.plan
    case = planned or PlannedCase(record.benchmark, record.method_version, record.axes)
    benchmark, axes = plan.series_of(record.benchmark, record.axes)
    group = benchmark, frozenset(pair for pair in axes if pair[0] not in case.compared)
    # The state's dtype has a column of its own.
    return Result(case, record, to_row(run, record), group, plan.label(case, ["state_dtype"]))
