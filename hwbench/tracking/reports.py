"""A comparison or a history as sentences and tables, for the terminal and Markdown alike."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from hwbench.grouping import grouped
from hwbench.results.numbers import significant
from hwbench.tracking.changes import Change
from hwbench.tracking.comparison import CONTROL_SLOWER, Comparison
from hwbench.tracking.environments import Environment, differences
from hwbench.tracking.history import ChangePoint, History
from hwbench.tracking.legs import with_leg
from hwbench.tracking.observations import CEILING_PROBE, STATUS, TIME, tolerance_of
from hwbench.tracking.sides import Sides
from hwbench.wording import counted, first_few

_QUIET_VERDICTS = ("no slower", "no worse", "not judged")
_ABOUT_CONTROLS = (
    "Where a control was timed, the change is that of the ratio to it, "
    "and the control's own change stands beside it."
)
_ABOUT_PAIRS = (
    "Both sides were sampled in turn. A change in time is their ratio, round by round, and "
    '"after" is the median before it at that ratio.'
)
_SAME_CODE = (
    "Both sides imported the same sources. If they should differ, install the changed code."
)
_SAME_CODE_IN_A_PAIR = (
    "Both sides imported the same modules. Only files that those load can differ."
)
_CHANGE_HEADERS = ("case", "metric", "before", "after", "change", "interval", "control")


@dataclass(frozen=True)
class Section:
    """Only `device` and the cells may hold text from a file."""

    title: str
    device: str
    headers: Sequence[str]
    rows: list[Sequence[str]]
    # Markdown folds it away.
    minor: bool = False

    def without_empty_columns(self) -> tuple[list[str], list[list[str]]]:
        used = [index for index in range(len(self.headers)) if any(r[index] for r in self.rows)]
        return [self.headers[i] for i in used], [[row[i] for i in used] for row in self.rows]


@dataclass(frozen=True)
class Report:
    headline: str
    remarks: list[str]
    sections: list[Section]
    # Files that were left out and runs that were cut short. These hold text from files.
    gaps: Sequence[str] = ()


def comparison_report(comparison: Comparison) -> Report:
    changes, sections = comparison.changes, []
    for sides in comparison.sides:
        own = [change for change in changes if change.device == sides.device]
        notable = [change for change in own if change.verdict not in _QUIET_VERDICTS]
        notable.sort(key=lambda change: not change.regression)
        # A result that is expected to repeat exactly is only listed when it has changed.
        varying = [c for c in own if c.metric == TIME or tolerance_of(c.metric).drift]
        quiet = [change for change in varying if change.verdict in _QUIET_VERDICTS]
        headers = ("verdict", *_CHANGE_HEADERS, "note")
        sections += [
            Section("Changes", sides.device, headers, list(map(_compared_row, notable))),
            Section("No worse", sides.device, headers, list(map(_compared_row, quiet)), minor=True),
            Section("Environments", sides.device, ("", "base", "new"), _environment_rows(sides)),
        ]
    regressions = sum(change.regression for change in changes)
    counts = Counter(change.verdict for change in changes)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    headline = counted(regressions, "regression") if regressions else "No regression found"
    return Report(
        f"{headline} in {counted(len(changes), 'result')}: {tally or 'nothing was measured'}",
        _comparison_remarks(comparison),
        [section for section in sections if section.rows],
    )


def _comparison_remarks(comparison: Comparison) -> list[str]:
    changes, remarks = comparison.changes, []
    is_a_pair = any(sides.are_a_pair for sides in comparison.sides)
    if any(sides.ran_the_same_code for sides in comparison.sides):
        remarks.append(_SAME_CODE_IN_A_PAIR if is_a_pair else _SAME_CODE)
    if comparison.paired:
        remarks.append(_ABOUT_PAIRS)
    controlled = [change for change in changes if change.control_percent is not None]
    if controlled:
        remarks.append(_ABOUT_CONTROLS)
    if slowed := [c.control_percent or 0.0 for c in controlled if c.verdict == CONTROL_SLOWER]:
        extent = (
            "Everything is" if len(slowed) == len(controlled) else f"{len(slowed)} of these are"
        )
        remarks.append(
            f"{extent} slower, control included, by about {median(slowed):.0f}%. That points to "
            "the machine or to something that all code shares, and is not counted as a regression."
        )
    unsure = [change for change in changes if change.verdict == "inconclusive"]
    if unsure:
        cure = "give each side a folder of several runs"
        if is_a_pair:
            cure = "raise --budget, or use a quieter machine"
        elif any(c.metric == TIME and c.control in (None, CEILING_PROBE) for c in unsure):
            cure += ", or raise passes in the suite's settings"
        remarks.append(
            "Inconclusive means that the interval allows both no change and one past the "
            f"threshold. To narrow it, {cure}."
            + ("" if is_a_pair else " Two commits are best told apart by run --against.")
        )
    return remarks


def _compared_row(change: Change) -> list[str]:
    verdict = change.verdict.upper() if change.regression else change.verdict
    return [verdict, *change_cells(change), change.note]


def _environment_rows(sides: Sides) -> list[Sequence[str]]:
    both = sides.base, sides.new
    origins = [runs[-1].imported_from or "" if runs else "" for runs in both]
    return [
        ["runs", *(_runs_named(runs) for runs in both)],
        ["commit", *(runs[-1].commit_name if runs else "" for runs in both)],
        *([["imported from", *origins]] if any(origins) else []),
        *([name, _fact(old), _fact(new)] for name, (old, new) in sides.differences.items()),
    ]


def _runs_named(runs: list[Environment]) -> str:
    return first_few([run.run_id for run in reversed(runs)], 1) or "none"


def history_report(found: Sequence[History]) -> Report:
    sections = []
    headers = (
        "id",
        "standing",
        "verdict",
        *_CHANGE_HEADERS,
        "first run",
        "commits",
        "also",
        "note",
    )
    for device, own in grouped(found, lambda h: with_leg(h.device, h.leg)).items():
        points = [(history, point) for history in own for point in history.points]
        points.sort(key=lambda pair: pair[1].first_after.started, reverse=True)
        new = [_point_row(*pair) for pair in points if pair[1].standing == "new"]
        past = [_point_row(*pair) for pair in points if pair[1].standing not in ("new", "control")]
        sections += [
            Section("New regressions", device, headers, new),
            Section(
                "Controls that moved, which the ratios do not show",
                device,
                ("verdict", "cases", "control", "first run", "commits", "also"),
                _control_rows(point for _, point in points if point.standing == "control"),
            ),
            Section("Other changes", device, headers, past, minor=bool(new)),
            Section(
                "Started anew, as the method, unit, inputs or control changed",
                device,
                ("case", "metric", "first run"),
                [(h.case, h.metric, h.runs[0].run_id) for h in own if h.restarted],
            ),
            Section("Imported results", device, ("from",), _origin_rows(own), minor=True),
        ]
    regressions = sum(point.standing == "new" for history in found for point in history.points)
    runs = len(
        {run.run_id for history in found if history.metric == STATUS for run in history.runs}
    )
    headline = counted(regressions, "new regression") if regressions else "No new regression"
    controlled = any(point.change.control for history in found for point in history.points)
    remarks = [_ABOUT_CONTROLS] if controlled else []
    if regressions:
        remarks.append("To accept one, run hwbench track again with --acknowledge and its id.")
    return Report(
        f"{headline} in {len(found)} series of {counted(runs, 'run')}",
        remarks,
        [section for section in sections if section.rows],
    )


def _origin_rows(found: Sequence[History]) -> list[Sequence[str]]:
    origins = dict.fromkeys(history.runs[-1].imported_from for history in found)
    return [[origin] for origin in origins if origin]


def _point_row(history: History, point: ChangePoint) -> Sequence[str]:
    change = point.change
    note = "; ".join(filter(None, (change.note, point.excuse)))
    return [
        history.id,
        point.standing,
        change.verdict,
        *change_cells(change),
        *sides_of(point),
        note,
    ]


def _control_rows(points: Iterable[ChangePoint]) -> list[Sequence[str]]:
    together = grouped(points, lambda point: (point.first_after.run_id, point.change.verdict))
    return [
        [
            verdict,
            str(len(own)),
            _signed(median(p.change.percent or 0 for p in own)),
            *sides_of(own[0]),
        ]
        for (_, verdict), own in together.items()
    ]


def sides_of(point: ChangePoint) -> list[str]:
    before, after = point.last_before, point.first_after
    unlike = differences(before, after).items()
    return [
        after.run_id,
        f"{before.commit_name} -> {after.commit_name}",
        ", ".join(f"{name} {_fact(old)} -> {_fact(new)}" for name, (old, new) in unlike),
    ]


def change_cells(change: Change) -> list[str]:
    return [
        change.case,
        change.metric,
        _value(change.before, change.unit),
        _value(change.after, change.unit),
        _signed(change.percent),
        " to ".join(map(_signed, change.interval or ())),
        _signed(change.control_percent),
    ]


def _value(value: float | str | None, unit: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if unit == "ms" and 0 < value < 0.1:
        value, unit = (value * 1e3, "us") if value >= 1e-3 else (value * 1e6, "ns")
    plain = 1e-3 <= abs(value) < 1e9 and not float(value).is_integer()
    return f"{significant(value) if plain else f'{value:.4g}'} {unit}".strip()


def _signed(percent: float | None) -> str:
    if percent is None:
        return ""
    return f"{percent:+.1f}%" if percent < 1e4 else f"x{1 + percent / 100:.3g}"


def _fact(value: object) -> str:
    return "none" if value is None else str(value)
