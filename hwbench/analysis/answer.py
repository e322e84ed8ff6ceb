"""A device's answer: what the reports conclude, what went wrong, and what to run next."""

import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.tables import WHY_MISSING
from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.report import all_reports
from hwbench.results.result import DeviceResults, Result, Speed, ids_of, standing
from hwbench.results.statement import Priority, Section, Statement, age_of
from hwbench.store.schema import FAILURES, OUT_OF_BUDGET, Run
from hwbench.wording import counted, first_few

_LONGEST_REASON = 120
_DOUBTS: dict[str, Callable[[Result], object]] = {
    "ran while the machine was busy. Repeat them before you quote their times": lambda r: (
        r.disturbed
    ),
    "ran while the GPU was throttled": lambda r: r.values.get("throttled_pct"),
}


def answer_of(device: DeviceResults, to_finish: Callable[[Run], str]) -> list[Statement]:
    """List its statements in the order of the sections, with one command at most."""
    concluded = [statement for report in all_reports() for statement in report.answer(device)]
    unspoken = _other_results(device, {r.id for s in concluded for r in s.results})
    found = [*_problems(device, to_finish), *concluded, *unspoken]
    steps = sorted((s for s in found if s.section is Section.NEXT), key=lambda s: s.priority)
    found = [s for s in found if s.section is not Section.NEXT]
    found += [_on_this_device(step, device) for step in steps[:1]]
    return sorted(found, key=_place)


def settled_by(run: Run, ended: Collection[str]) -> list[Statement]:
    """List the conclusions that waited for these benchmarks, and that no later case can change."""
    pending = {case.benchmark for case in run.pending}
    reports = [r for r in all_reports() if r.rests_on & {*ended} and not r.rests_on & pending]
    devices = latest_by_device([run]) if reports else []
    found = (s for device in devices for r in reports for s in (r.at_once or r.answer)(device))
    return sorted((s for s in found if s.section is not Section.NEXT), key=_place)


def _place(statement: Statement) -> tuple[int, Priority]:
    return list(Section).index(statement.section), statement.priority


def findings(device: DeviceResults, view: str | None = None) -> list[Statement]:
    """List the findings of every report, or of the reports in one view of the page."""
    return [
        finding
        for report in all_reports()
        if report.findings and view in (None, report.view)
        for finding in report.findings(device)
    ]


def _problems(device: DeviceResults, to_finish: Callable[[Run], str]) -> Iterator[Statement]:
    def problem(text: str, results: list[Result], priority: Priority) -> Statement:
        return Statement(text, Section.PROBLEMS, priority, results=results)

    failed = [result for result in device.results if result.record.status in FAILURES]
    for is_peer, cases in sorted(grouped(failed, lambda result: result.record.peer).items()):
        first, whose = cases[0].record, (" of peers" if is_peer else "")
        name = f"{first.benchmark} {common.case_name(cases[0])}"
        reason = " ".join(str(first.reason).split())
        reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}..."
        example = f"{', such as' if len(cases) > 1 else ':'} {name} ({first.status}: {reason})"
        priority = Priority.DETAIL if is_peer else Priority.ALWAYS
        yield problem(f"{counted(len(cases), 'case')}{whose} failed{example}.", cases, priority)
    if gone := [result for result in device.results if result.since]:
        names = first_few(list(map(common.title_of, gone)), 2)
        text = f"The newest results lack {counted(len(gone), 'case')}: {names}. {WHY_MISSING}."
        yield problem(text, gone, Priority.ALWAYS)
    for doubt, applies in _DOUBTS.items():
        if cases := [result for result in device.results if applies(result)]:
            names = first_few(list(dict.fromkeys(result.record.benchmark for result in cases)), 3)
            yield problem(
                f"{counted(len(cases), 'case')} of {names} {doubt}.", cases, Priority.SUPPORTING
            )
    if pending := (newest := device.runs[-1]).pending:
        names = first_few(list(dict.fromkeys(case.benchmark for case in pending)), 3)
        total = len(newest.header.plan.cases)
        is_spent = any(record.reason == OUT_OF_BUDGET for record in newest.records.values())
        why = f", as {OUT_OF_BUDGET}" if is_spent else ""
        text = f"{len(pending)} of {total} cases have not run ({names}){why}."
        yield problem(text, [], Priority.ALWAYS)
        yield Statement(
            "Finishes the run.", Section.NEXT, Priority.ALWAYS, command=to_finish(newest)
        )


def _other_results(device: DeviceResults, spoken_of: set[str]) -> Iterator[Statement]:
    """Count the results that no report speaks for, and say which of a user's variants win."""
    by_benchmark = grouped(device.results, lambda result: result.record.benchmark)
    users = (cases for cases in device.sampled_together if not cases[0].built_in)
    rivalled = (cases for cases in users if len(_fastest_first(cases)) > 1)
    contests = grouped(rivalled, lambda cases: cases[0].record.benchmark)
    for benchmark, results in by_benchmark.items():
        if spoken_of and (results[0].built_in or spoken_of.intersection(ids_of(results))):
            continue
        statuses = Counter(result.since or result.record.status for result in results)
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        # A built-in benchmark has probes among its variants, which only its report can tell apart.
        groups = standing(contests.get(benchmark, []), lambda cases: _fastest_first(cases)[:2])
        wins = Counter(filter(None, map(_clear_winner, groups))).most_common(1)
        text = f"{benchmark}: {counted(len(results), 'case')} ({counts})."
        for name, count in wins:
            text += f" {name} is clearly the fastest in {count} of {counted(len(groups), 'group')}."
            text += age_of([result for group in groups for result in group])
        yield Statement(text, Section.RESULTS, Priority.MAIN, results=results)


def _fastest_first(group: list[Result]) -> list[Result]:
    paired = (result for result in group if result.number("speedup") > 0)
    return sorted(paired, key=lambda result: -result.number("speedup"))


def _clear_winner(group: list[Result]) -> str | None:
    best, *others = _fastest_first(group)
    is_clear = all(Speed.of(best).beats(Speed.of(other)) for other in others)
    return best.case.variant if is_clear and not best.disturbed else None


def _on_this_device(step: Statement, device: DeviceResults) -> Statement:
    """Add `--device` to a command, which without it would measure the first GPU."""
    if "--device" not in device.runs[-1].header.command or "--resume" in step.command:
        return step
    return replace(step, command=f"{step.command} --device {shlex.quote(device.hardware.spec)}")
