"""Each device's newest results."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise

from hwbench.analysis.device_names import names_of
from hwbench.analysis.frame import to_row
from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.report import declaration_in, usual_name
from hwbench.results.result import DeviceResults, Result
from hwbench.store.schema import OUT_OF_BUDGET, PlannedCase, Record, Run

# So many hosts of one class, each first used this long after the last, are a CI job's.
_FEWEST_CHANGING_HOSTS, _BETWEEN_HOSTS = 3, timedelta(hours=12)


def latest_by_device(runs: Sequence[Run], *, merging_hosts: bool = False) -> list[DeviceResults]:
    """`runs` is oldest first. `merging_hosts` makes one device of a CI job's changing hosts.

    The devices are in order of name, so that another run changes neither that order nor the
    colours that follow from it. Published cards come after the user's own.
    """
    histories = []
    for own in grouped(runs, lambda run: run.header.device.device_class).values():
        hosts = list(grouped(own, lambda run: run.header.device.id).values())
        histories += [own] if merging_hosts and _took_turns(hosts) else hosts
    names = names_of([history[-1].header.device for history in histories])
    devices = sorted(map(_latest, names, histories), key=lambda d: (d.is_published, d.name))
    published = [device for device in devices if device.is_published]
    return [replace(device, published=published) for device in devices]


def _took_turns(hosts: list[list[Run]]) -> bool:
    try:
        spans = [[datetime.fromisoformat(run.header.started) for run in own] for own in hosts]
        gaps = [later[0] - earlier[-1] for earlier, later in pairwise(spans)]
    except (TypeError, ValueError):
        return False
    return len(hosts) >= _FEWEST_CHANGING_HOSTS and min(gaps) >= _BETWEEN_HOSTS


def _latest(name: str, runs: list[Run]) -> DeviceResults:
    """A group comes from one run, so that its times and ratios agree.

    The cases that only an earlier run has tried stay after it, marked as superseded.
    """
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
                groups[key] = _replacing(groups.get(key, []), group)
    results = [result for group in groups.values() for result in group]
    used = {result.values["run_id"] for result in results} | {runs[-1].header.run_id}
    hosts = len({run.header.device.id for run in runs})
    return DeviceResults(name, [run for run in runs if run.header.run_id in used], results, hosts)


def _replacing(earlier: list[Result], newer: list[Result]) -> list[Result]:
    tried = {r.case.variant for r in newer if r.record.status != "skipped"}
    kept = {
        r.case.variant: replace(r, superseded=True)
        for r in earlier
        if r.record.status == "ok" and r.case.variant not in tried
        if r.record.method_version == newer[0].record.method_version
    }
    return [*(r for r in newer if r.case.variant not in kept), *kept.values()]


def _result(run: Run, record: Record, planned: PlannedCase | None) -> Result:
    plan = run.header.plan
    case = planned or PlannedCase(record.benchmark, record.method_version, record.axes)
    benchmark, axes = plan.series_of(record.benchmark, record.axes)
    group = benchmark, frozenset(pair for pair in axes if pair[0] not in case.compared)
    label = plan.label(case, without=common.AXES_WITH_A_COLUMN)
    row, declaration = to_row(run, record), declaration_in(plan, record)
    return Result(
        case, record, row, group, label, usual_name(record), declaration, run.header.started[:10]
    )
