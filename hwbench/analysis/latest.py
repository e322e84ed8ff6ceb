"""Each device's newest results."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hwbench.store.frame import to_row
from hwbench.store.schema import OUT_OF_BUDGET, Record, Run


@dataclass(frozen=True)
class Result:
    record: Record
    # The case as a row of the export: axes, metrics and details by name.
    values: dict[str, Any]
    # The axes that tell its group from others, such as "adamw gpt2 bf16".
    label: str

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
        device = run.header.device
        by_device.setdefault((device.device_class, device.id), []).append(run)
    alike = Counter(device_class for device_class, _ in by_device)
    return [
        _latest(f"{name} #{identity[:6]}" if alike[name] > 1 else name, own)
        for (name, identity), own in by_device.items()
    ]


def _latest(name: str, runs: list[Run]) -> DeviceResults:
    groups: dict[tuple[str, str], list[Result]] = {}
    for run in runs:
        newer: dict[tuple[str, str], list[Result]] = {}
        for record in run.in_plan_order():
            if record.reason != OUT_OF_BUDGET:
                result = Result(record, to_row(run, record), _label(run, record))
                newer.setdefault((record.benchmark, record.group), []).append(result)
        groups |= newer
    results = [result for group in groups.values() for result in group]
    used = {result.values["run_id"] for result in results} | {runs[-1].header.run_id}
    return DeviceResults(name, [run for run in runs if run.header.run_id in used], results)


def _label(run: Run, record: Record) -> str:
    defaults = run.header.plan.axis_defaults.get(record.benchmark, {})
    return " ".join(
        value if isinstance(value, str) else f"{axis}={value}"
        for axis, value in record.axes.items()
        if axis not in ("impl", "state_dtype") and value != defaults.get(axis)
    )
