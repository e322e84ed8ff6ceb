"""`hwbench run --against` and `hwbench bisect`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import typer

import hwsuites
from hwbench.cli import run_command
from hwbench.cli.run_command import Request
from hwbench.cli.terminal import remark
from hwbench.cli.tracking_commands import Judging, print_comparison, print_report
from hwbench.errors import InputError
from hwbench.planning.discovery import (
    NotImportedError,
    load_benchmarks,
    load_named,
    named_module,
    search_from_here,
)
from hwbench.planning.protocol import REGISTRY
from hwbench.running.devices import parse_device
from hwbench.running.headers import Launch
from hwbench.running.orphans import scratch_folder
from hwbench.running.pairing.alternation import Budget, Unsettled
from hwbench.running.pairing.arena import Arena
from hwbench.running.pairing.copies import BuildError
from hwbench.running.pairing.isolation import importing_from
from hwbench.running.pairing.repository import Repository
from hwbench.running.pairing.side import Loading, Side, why_not_imported
from hwbench.running.pairing.workshop import Workshop
from hwbench.store.folders import shortfall_of
from hwbench.store.runfile import create_run_file
from hwbench.store.schema import FAILURES, CaseKey, Plan, Run
from hwbench.tracking.bisection import Bisection, Wanted
from hwbench.tracking.bisection_report import Outcome, bisection_json, bisection_report
from hwbench.tracking.comparison import Comparison, compare
from hwbench.tracking.observations import STATUS, observe
from hwbench.tracking.reports import Section
from hwbench.wording import counted, listed

# With the start and the last group, a comparison then stays under five minutes.
USUAL_BUDGET_S = 275
_IF_MISSING = "Run this from the folder that holds it, and see that git does not ignore it"


@dataclass(frozen=True)
class _Prepared:
    workshop: Workshop
    arena: Arena
    plan: Plan


def run_against(request: Request, name: str, build: str | None, judging: Judging) -> bool:
    """Return whether the gate fails."""
    _refuse_other_places(request)
    repository = Repository.around(Path.cwd())
    revision = repository.revision(name)
    if request.dry_run:
        return run_command.execute(request)
    with _prepared(request, repository, build) as prepared:
        workshop, arena = prepared.workshop, prepared.arena
        versions = workshop.revision(revision), workshop.working_tree()
        folder = run_command.output_folder(request.out)
        folder.mkdir(parents=True, exist_ok=True)
        remark(
            f"{counted(len(prepared.plan.cases), 'case')} on {arena.device.device_class}: the "
            f"working tree against {revision.name} ({revision.subject})"
        )
        command = [*run_command.command_of(request), "--against", revision.id]
        launch, runs = Launch(prepared.plan, command), list[Run]()
        unsettled = _unsettled(judging.threshold)
        try:
            base, new = arena.measure(
                versions, launch, _budget(request), unsettled, lambda *both: runs.extend(both)
            )
        except KeyboardInterrupt:
            _store(runs, folder)
            raise
    _store(runs, folder)
    comparison = compare([base], [new], judging.threshold)
    gaps = [gap for run in (new, base) if (gap := shortfall_of(run))]
    why_not = None if comparison.regressed else _why_nothing_was_compared(base, new)
    modules = _own_code(base, new, arena.own_modules, versions[0].lent)
    return print_comparison(comparison, gaps, judging, [modules], why_not)


def bisect(request: Request, ends: tuple[str, str], build: str | None, judging: Judging) -> bool:
    """Return whether a commit was confirmed."""
    _refuse_other_places(request)
    repository = Repository.around(Path.cwd())
    good, bad = (repository.revision(name).id for name in ends)
    commits = len(repository.line_between(good, bad)) - 1
    unbuildable: dict[str, str] = {}
    with _prepared(request, repository, build) as prepared:
        workshop, arena, plan = prepared.workshop, prepared.arena, prepared.plan

        def compared(older: str, newer: str, own: Plan, wanted: Wanted | None) -> tuple[Run, Run]:
            base, new = (workshop.revision(repository.revision(c)) for c in (older, newer))
            remark(f"Measuring {new.tree.name} against {base.tree.name}")
            unsettled = _unsettled(judging.threshold, wanted)
            return arena.measure((base, new), Launch(own, []), _budget(request), unsettled)

        def skip(commit: str, cause: str) -> None:
            unbuildable[commit] = cause
            remark(f"Skipping {commit[:10]}: {cause}")

        def measure(older: str, newer: str, wanted: Wanted) -> Comparison | None:
            if unbuildable.keys() & {older, newer}:
                return None
            try:
                runs = compared(older, newer, _only(plan, keys, wanted), wanted)
            except BuildError as error:
                skip(older if older.startswith(error.tree) else newer, error.cause)
                return None
            # Code that a set-up imports can be broken without failing any build.
            if all(metric != STATUS for _, metric in wanted):
                for commit, run in zip((older, newer), runs, strict=True):
                    if all(record.status in FAILURES for record in run.records.values()):
                        skip(commit, str(run.in_plan_order()[0].reason))
            return compare(runs[:1], runs[1:], judging.threshold)

        remark(
            f"{counted(len(plan.cases), 'case')} on {arena.device.device_class}, over "
            f"{counted(commits, 'commit')}"
        )
        first, last = compared(good, bad, plan, None)
        keys, whole = _keys_by_label(last), compare([first], [last], judging.threshold)
        if not whole.regressed and (why_not := _why_nothing_was_compared(first, last)):
            raise InputError(f"no case can be compared, as {why_not}. Give a later commit as GOOD")
        search = Bisection(repository, measure)
        explanations = search.explain(good, bad, whole)

    def subject_of(commit: str) -> str:
        return repository.revision(commit).subject

    outcome = Outcome(good, bad, whole, explanations, search.trail, unbuildable, subject_of)
    unreached = len({case.key for run in (first, last) for case in run.pending})
    gaps = [f"--budget ran out before {counted(unreached, 'case')}"] if unreached else []
    report = bisection_report(outcome)
    print_report(judging.format, report, gaps, lambda _: bisection_json(outcome), leads=True)
    return bool(outcome.steps)


def _refuse_other_places(request: Request) -> None:
    run_command.require_a_budget(request)
    every_device = request.device is not None and parse_device(request.device) == "all"
    if request.ray or every_device:
        raise InputError(
            "two versions are measured in turn on one device of this host: leave out --ray and "
            "--device all"
        )
    if request.resume:
        raise InputError("a comparison cannot be resumed: leave out --resume")


@contextmanager
def _prepared(request: Request, repository: Repository, build: str | None) -> Iterator[_Prepared]:
    """The working tree says which cases there are."""
    named = list(map(named_module, request.benchmarks))
    if named:
        search_from_here()
    try:
        with run_command.ending_in_order(), scratch_folder() as scratch:
            workshop = Workshop(repository, scratch, build, remark)
            tree = workshop.working_tree().tree
            try:
                with importing_from(tree):
                    modules = load_benchmarks(hwsuites.MODULES)
                    load_named(named, _IF_MISSING)
            except NotImportedError as error:
                raise why_not_imported(error.module, tree, error.cause) from None
            with Side(tree, None, forks=False) as inspector:
                plan = run_command.plan_of(_with_whole_paths(request), inspector)
            announced = [module for module in modules if module not in hwsuites.MODULES]
            workshop.offer_to_lend([*announced, *named])
            # One that defines a planned benchmark must load, or its cases would pass as new.
            defining = {REGISTRY[case.benchmark].set_up.__module__ for case in plan.cases}
            needed = [module for module in announced if module in defining]
            ours = hwsuites.__name__ if _needs_ours(plan) else None
            loading = Loading(ours, [*needed, *named], announced)
            spec = request.device and parse_device(request.device)
            arena = Arena(spec, loading, tree, ["hwbench.cli.app"], remark)
            yield _Prepared(workshop, arena, plan)
    except BuildError as error:
        for line in error.output.splitlines():
            remark(line)
        raise
    except KeyboardInterrupt as interruption:
        remark("Interrupted. Your files are as they were")
        raise typer.Exit(run_command.status_after(interruption)) from None


def _with_whole_paths(request: Request) -> Request:
    """The workers run in the copies, which lack the data that git ignores."""

    def whole(arguments: Sequence[str]) -> list[str]:
        paths = [Path(argument).expanduser() for argument in arguments]
        pairs = zip(arguments, paths, strict=True)
        return [str(path.absolute()) if path.exists() else given for given, path in pairs]

    return replace(request, models=whole(request.models), workloads=whole(request.workloads))


def _needs_ours(plan: Plan) -> bool:
    return any(REGISTRY[case.benchmark].built_in for case in plan.cases)


def _budget(request: Request) -> Budget:
    now = time.monotonic()
    if request.budget is None:
        return Budget(soft=now + USUAL_BUDGET_S)
    return Budget(hard=now + request.budget)


def _unsettled(threshold: float | None, wanted: Wanted | None = None) -> Unsettled:
    def cases(base: Run, new: Run) -> set[CaseKey]:
        comparison, keys = compare([base], [new], threshold), _keys_by_label(new)
        if wanted is None:
            return {keys[label] for label, _ in comparison.unsettled}
        shifts = ((own, comparison.shifts[own]) for own in wanted if own in comparison.paired)
        return {keys[result[0]] for result, shift in shifts if not wanted[result](shift)}

    return cases


def _keys_by_label(run: Run) -> dict[str, CaseKey]:
    return {observed.label: observed.planned.key for _, observed in observe(run)}


def _only(plan: Plan, keys: dict[str, CaseKey], wanted: Wanted) -> Plan:
    """The cases of these results, and those of any other benchmark that they build on."""
    chosen = {keys[label] for label, _ in wanted}
    names = {benchmark for benchmark, _ in chosen}
    needed = {own for name in names for own in REGISTRY[name].builds_on} - names
    return replace(plan, cases=[c for c in plan.cases if c.key in chosen or c.benchmark in needed])


def _store(runs: Sequence[Run], folder: Path) -> None:
    for run in runs:
        run.path = create_run_file(folder, run.header, run.in_plan_order())
        remark(f"Run file: {run.path}")


def _why_nothing_was_compared(base: Run, new: Run) -> str | None:
    """Cases that are all new, or all mended, are a result. Raises where there is none at all."""
    if any(len(run.pending) == len(run.header.plan.cases) for run in (base, new)):
        raise InputError("--budget ran out before any case was measured. Raise it")
    every = new.in_plan_order()
    ours = [record for record in every if not record.peer] or every
    pairs = [(base.records[record.key], record) for record in ours if record.status == "ok"]
    if not pairs:
        fix = "Each side is a copy without the files that git ignores: make those with --build CMD"
        raise InputError(
            f"no case runs on either side, so none can be compared. The first is {ours[0].status}: "
            f"{ours[0].reason}. {fix if ours[0].status == 'crashed' else 'Choose other cases'}"
        )
    if any((old.status, old.method_version) == ("ok", now.method_version) for old, now in pairs):
        return None
    old = pairs[0][0]
    if old.status == "ok":
        return "the older commit has another method_version"
    return f"at the older commit the first case is {old.status}: {old.reason}"


def _own_code(base: Run, new: Run, modules: set[str], lent: frozenset[str]) -> Section:
    def digest(run: Run, module: str) -> str:
        return run.header.code[module].digest if module in run.header.code else ""

    rows: list[Sequence[str]] = []
    for module in sorted(modules):
        old, now = digest(base, module), digest(new, module)
        note = (
            f"the base has the working tree's {listed(own)}"
            if (own := _within(module, lent))
            else ""
        )
        rows.append([module, old, now, "differs" if old != now else "same" if now else "", note])
    headers = ("module", "base", "new", "sources", "note")
    return Section("Imported from each side's own copy", "", headers, rows, minor=not lent)


def _within(package: str, modules: frozenset[str]) -> list[str]:
    return sorted(name for name in modules if name.partition(".")[0] == package)
