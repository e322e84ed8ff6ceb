"""Each device's newest results."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from hwbench.store.frame import to_row
from hwbench.store.schema import OUT_OF_BUDGET, Record, Run

_MOST_CPU_WAIT_PCT = 5


@dataclass(frozen=True)
class Result:
    record: Record
    # The case as a row of the export: axes, metrics and details by name.
    values: dict[str, Any]
    # Equal for cases that differ only in `impl`, in any run.
    group: Hashable
    label: str

    @property
    def disturbed(self) -> bool:
        """Whether other processes kept its threads from the cores while it was sampled."""
        return bool((self.values.get("cpu_wait_pct") or 0) > _MOST_CPU_WAIT_PCT)

    @property
    def impl(self) -> str:
        return str(self.record.axes.get("impl", ""))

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


def latest_by_device(runs: Sequence[Run]) -> list[DeviceResults]:
    """A group comes whole from one run, so its times and ratios agree. `runs` is oldest first."""
    by_device: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        by_device.setdefault(run.header.device.identity, []).append(run)
    alike = Counter(device_class for device_class, _ in by_device)
    return [
        _latest(f"{name} #{identity[:6]}" if alike[name] > 1 else name, own)
        for (name, identity), own in by_device.items()
    ]


def _latest(name: str, runs: list[Run]) -> DeviceResults:
    groups: dict[object, list[Result]] = {}
    for run in runs:
        newer: dict[object, list[Result]] = {}
        for record in run.in_plan_order():
            if record.reason != OUT_OF_BUDGET:
                result = _result(run, record)
                newer.setdefault(result.group, []).append(result)
        for key, group in newer.items():
            if key not in groups or any(result.record.status != "skipped" for result in group):
                groups[key] = group
    results = [result for group in groups.values() for result in group]
    used = {result.values["run_id"] for result in results} | {runs[-1].header.run_id}
    return DeviceResults(name, [run for run in runs if run.header.run_id in used], results)


def _result(run: Run, record: Record) -> Result:
    plan = run.header.plan
    axes = plan.telling_axes(record.benchmark, record.axes)
    axes.pop("impl", None)
    group = record.benchmark, frozenset(axes.items())
    # It has a column of its own.
    axes.pop("state_dtype", None)
    return Result(record, to_row(run, record), group, plan.label(record.benchmark, axes))
