"""Each device's newest results, under the name that a person would call it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from pathlib import Path

from hwbench.analysis.export import to_row
from hwbench.errors import InputError
from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.report import declaration_in, usual_name
from hwbench.results.result import DeviceResults, Result, replaces
from hwbench.store.folders import StoredRuns, newest_of
from hwbench.store.schema import FAILURES, OUT_OF_BUDGET, Device, PlannedCase, Record, Run
from hwbench.tracking.environments import TOGETHER, environment_of, in_commit_order, start_of
from hwbench.wording import counted

# A run's results, by the group that a newer run replaces as a whole.
_Groups = dict[Hashable, list[Result]]

_UNDATED = datetime.min.replace(tzinfo=UTC)
_CPU = re.compile(r"(?P<brand>.*) \((?P<numbers>[^()]*)\), (?P<threads>\d+) threads?")
_TRIMMINGS = re.compile(
    r"\((R|TM)\)| CPU\b| Processor\b| @ [\d.]+ ?GHz| \d+-Cores?\b", re.IGNORECASE
)
_SIZE_AND_POWER_LIMIT = re.compile(r", \d+ GiB, \d+ SMs(, \d+ W)?")
# By x86 family, the first and last model number of each design.
_X86_DESIGNS = {
    6: [
        (63, 63, "Haswell"),
        (79, 79, "Broadwell"),
        (85, 85, "Skylake or Cascade Lake"),
        (106, 108, "Ice Lake"),
        (143, 143, "Sapphire Rapids"),
        (173, 174, "Granite Rapids"),
        (207, 207, "Emerald Rapids"),
    ],
    23: [(0x00, 0x2F, "Zen"), (0x30, 0xAF, "Zen 2")],
    25: [
        (0x00, 0x0F, "Zen 3"),
        (0x10, 0x1F, "Zen 4"),
        (0x20, 0x5F, "Zen 3"),
        (0x60, 0xAF, "Zen 4"),
    ],
    26: [(0x00, 0x4F, "Zen 5"), (0x60, 0x7F, "Zen 5")],
}
_ARM_DESIGNS = {"0xd0c": "N1", "0xd40": "V1", "0xd49": "N2", "0xd4f": "V2"}


def read_devices(paths: Iterable[Path]) -> list[DeviceResults]:
    """Read each device's newest results from run files, or folders of them."""
    return latest_by_device(newest_of(StoredRuns(paths)))


def latest_by_device(runs: Sequence[Run]) -> list[DeviceResults]:
    """Sort the results of `runs`, which is oldest first, by device.

    The hosts of a class are one device, but for those of a fleet. The devices are in order of name,
    so that another run changes neither that order nor the colours that follow from it. Published
    cards come after the user's own.
    """
    histories: list[tuple[list[Run], bool]] = []
    for alike in grouped(runs, lambda run: run.header.device.device_class).values():
        fleet, hosts = _fleet_among(alike), grouped(alike, _host)
        histories += [(history, True) for host, history in hosts.items() if host in fleet]
        if others := [run for run in alike if _host(run) not in fleet]:
            histories.append((others, False))
    names = names_of([history[-1].header.device for history, _ in histories])
    devices = [
        replace(_latest(name, history), is_of_a_fleet=is_of_a_fleet)
        for name, (history, is_of_a_fleet) in zip(names, histories, strict=True)
    ]
    devices.sort(key=lambda device: (device.is_published, device.name))
    published = [device for device in devices if device.is_published]
    return [replace(device, published=published) for device in devices]


def _host(run: Run) -> str:
    return run.header.device.id


def _fleet_among(runs: list[Run]) -> set[str]:
    """Find the hosts that began one suite at one time, with the same software.

    Two jobs of a CI system can do that by chance. So they must be most of their class, or have been
    asked for by one command, at the commit of the newest such batch.
    """
    batches: list[list[Run]] = []
    alike = grouped(
        runs, lambda r: (r.header.plan.suite, r.header.commit, *r.header.packages.items())
    )
    for first, *later in alike.values():
        batches.append([first])
        for run in later:
            if _start(run) - _start(batches[-1][-1]) >= TOGETHER:
                batches.append([])
            batches[-1].append(run)
    batches = [batch for batch in batches if len(set(map(_host, batch))) > 1]
    batches.sort(key=lambda batch: batch[0].when)
    hosts = set(map(_host, runs))
    return {
        _host(run)
        for batch in batches
        if 2 * len(set(map(_host, batch))) > len(hosts)
        or (
            batch[0].header.names_a_fleet and batch[0].header.commit == batches[-1][0].header.commit
        )
        for run in batch
    }


def _start(run: Run) -> datetime:
    try:
        return start_of(run.header)
    except InputError:
        return _UNDATED


def _latest(name: str, runs: list[Run]) -> DeviceResults:
    """Take each group from its newest run alone, so that its times and ratios agree.

    The cases that only an earlier run has tried stay after it, marked as superseded.
    """
    if all(run.header.is_imported and _start(run) > _UNDATED for run in runs):
        # An old commit that is measured again is not the project's newest state.
        runs = [runs[index] for index in in_commit_order(list(map(environment_of, runs)))]
    by_run = list(map(_groups_in, runs))
    device = _of_groups(name, runs, by_run)
    hosts = grouped(zip(runs, by_run, strict=True), lambda pair: _host(pair[0])).values()
    if len(hosts) == 1:
        return device
    return replace(device, hosts=[_of_groups(name, *zip(*host, strict=True)) for host in hosts])


def _groups_in(run: Run) -> _Groups:
    groups: _Groups = {}
    planned = {case.key: case for case in run.header.plan.cases}
    for record in run.in_plan_order():
        if record.reason != OUT_OF_BUDGET:
            result = _result(run, record, planned.get(record.key))
            # An emulation is not sampled with its group, and so does not replace it.
            emulated = record.axes.get("impl") == "emulated"
            alone = result.case.variant if result.declaration.replaced_by_case else emulated
            groups.setdefault((result.group, alone), []).append(result)
    return groups


def _of_groups(name: str, runs: Sequence[Run], by_run: Sequence[_Groups]) -> DeviceResults:
    histories: dict[Hashable, list[list[Result]]] = {}
    for groups in by_run:
        for key, group in groups.items():
            history = histories.setdefault(key, [])
            # A skip does not replace an older measurement.
            if not (history and _is_skipped(group) and not _is_skipped(history[-1])):
                history.append(group)
    for key in _missing_imports(runs, by_run):
        histories[key][-1] = [
            replace(result, superseded=True, since="missing") for result in histories[key][-1]
        ]
    newest = {key: reduce(_replacing, history) for key, history in histories.items()}
    used = {r.run.when for results in newest.values() for r in results} | {runs[-1].when}
    pairs = [(run, groups) for run, groups in zip(runs, by_run, strict=True) if run.when in used]
    in_order = dict.fromkeys(key for _, groups in pairs for key in groups)
    results = [result for key in in_order for result in newest[key]]
    together = _sampled_together([(histories[key], newest[key]) for key in in_order])
    return DeviceResults(name, [run for run, _ in pairs], results, together)


def _is_skipped(group: list[Result]) -> bool:
    return all(result.record.status == "skipped" for result in group)


def _missing_imports(runs: Sequence[Run], by_run: Sequence[_Groups]) -> Iterator[Hashable]:
    """Find the imported cases that stopped while others of their file went on.

    pytest-benchmark writes nothing of a test that fails.
    """
    later = set[Hashable]()
    for run, groups in reversed(list(zip(runs, by_run, strict=True))):
        if run.header.is_imported and not run.header.device.is_published:
            yield from groups.keys() - later if groups.keys() & later else ()
            later |= groups.keys()


def _sampled_together(groups: list[tuple[list[list[Result]], list[Result]]]) -> list[list[Result]]:
    """Keep what a run has passed of a benchmark, until newer runs have replaced each group of it.

    `groups` has each one's results run by run, and its newest results.
    """
    found, needed = [], set[Hashable]()
    for history, newest in groups:
        failed = {r.case.variant: r.record.status for r in newest if r.record.status in FAILURES}
        kept: list[list[Result]] = []
        for group in reversed(history):
            passed = [result for result in group if result.record.status == "ok"]
            if not passed or any(_outdates(newer, passed) for newer in kept):
                continue
            if not any(replaces(newer, passed) for newer in kept):
                needed.add((passed[0].run.when, passed[0].record.benchmark))
            kept.append(passed)
            found.append((passed, None if group is history[-1] else failed))
    return [
        passed
        if failed is None
        else [replace(r, superseded=True, since=failed.get(r.case.variant, "")) for r in passed]
        for passed, failed in found
        if (passed[0].run.when, passed[0].record.benchmark) in needed
    ]


def _outdates(newer: list[Result], older: list[Result]) -> bool:
    """Whether it has passed all of them by another method, however disturbed it was."""
    variants = {result.case.variant for result in newer}
    is_other = newer[0].record.method_version != older[0].record.method_version
    return is_other and all(result.case.variant in variants for result in older)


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
    declaration = declaration_in(plan, record)
    return Result(
        run, case, record, to_row(run, record), group, label, usual_name(record), declaration
    )


def names_of(devices: Sequence[Device]) -> list[str]:
    """Name the devices as briefly as can be while no two names are the same."""
    classes = Counter(device.device_class for device in devices)
    short = Counter(map(plain_name, classes))
    names = []
    for device in devices:
        name = plain_name(device.device_class)
        name = name if short[name] == 1 else device.device_class
        names.append(f"{name} #{device.id[:6]}" if classes[device.device_class] > 1 else name)
    return names


def plain_name(device_class: str) -> str:
    """Shorten a class's name. Threads are called cores, as torch takes one for each core."""
    if device_class.endswith(" (published)"):
        # Ten of them share a table's width.
        return _TRIMMINGS.sub("", device_class.removeprefix("NVIDIA "))
    if not (cpu := _CPU.fullmatch(device_class)):
        return _SIZE_AND_POWER_LIMIT.sub("", device_class, count=1)
    brand, design = _TRIMMINGS.sub("", cpu["brand"]), _design(cpu["numbers"])
    named = f"{brand}, {design}" if design else f"{brand} ({cpu['numbers']})"
    return f"{named}, {counted(int(cpu['threads']), 'core')}"


def _design(numbers: str) -> str | None:
    if x86 := re.fullmatch(r"family (\d+), model (\d+)", numbers):
        family, model = map(int, x86.groups())
        designs = _X86_DESIGNS.get(family, [])
        return next((name for first, last, name in designs if first <= model <= last), None)
    core = _ARM_DESIGNS.get(numbers.removeprefix("implementer 0x41, part "))
    return core and f"Neoverse {core}"
