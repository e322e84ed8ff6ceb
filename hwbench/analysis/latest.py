"""Each device's newest results."""

from collections import Counter
from collections.abc import Sequence

from hwbench.analysis.frame import to_row
from hwbench.grouping import grouped
from hwbench.results.result import DeviceResults, Result
from hwbench.store.schema import OUT_OF_BUDGET, PlannedCase, Record, Run
from hwbench.topics import common, declaration_in, usual_name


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
                alone = result.case.variant if result.declaration.replaced_by_case else emulated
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
    label = plan.label(case, without=common.AXES_WITH_A_COLUMN)
    row, declaration = to_row(run, record), declaration_in(plan, record)
    return Result(case, record, row, group, label, usual_name(record), declaration)
