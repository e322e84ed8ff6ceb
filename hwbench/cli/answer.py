"""Print the devices' answers on one screen, and their parts while a run goes on."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from hwbench.analysis.answer import answer_of
from hwbench.analysis.fleet import fleet_findings
from hwbench.analysis.tables import device_tables
from hwbench.cli.details import print_table
from hwbench.cli.request import files_among
from hwbench.cli.terminal import literal, say, stdout, wrapped
from hwbench.device_kinds import DeviceKind
from hwbench.grouping import grouped
from hwbench.results.result import DeviceResults
from hwbench.results.statement import Priority, Section, Statement
from hwbench.store.privacy import without_secrets
from hwbench.store.schema import Run
from hwbench.wording import counted, listed
from hwsuites.gpus import published

LINES, COLUMNS = 40, 100
_GUTTER = 11
_OF_FILES = ("--model", "--workload")
_MOST_ON_A_FLEET = 6
_CODE_HINT = "Its code is under --details."
_STYLES = {Section.USE: "bold green", Section.AVOID: "bold yellow", Section.PROBLEMS: "bold red"}


class _Line(NamedTuple):
    text: str = ""
    style: str = ""
    label: Section | None = None


class _Part(NamedTuple):
    """Lines that stay or go together."""

    block: int
    section: Section
    priority: Priority
    lines: list[_Line]


def print_answer(
    devices: Sequence[DeviceResults],
    to_finish: Callable[[Run], str],
    sources: Sequence[Path | str],
    *,
    before: Sequence[str] = (),
    command: str = "show",
    as_typed: Callable[[str], str] = str,
    with_tables: bool = True,
) -> None:
    """Print the answers, and leave room for `before`, which the caller prints next.

    `sources` are the arguments for the line that points to the details. Without any, the details
    follow, and the answer is given whole. `as_typed` gives a command's files their folders back.
    """
    more = shlex.join(["hwbench", command, *map(str, sources), "--details"])
    hint = [f"Details: {more}"] if sources else []
    room = LINES - sum(map(_height, [*hint, *before])) if sources else math.inf
    cards = [device for device in devices if device.is_published]
    if len(cards) > 1:
        measured = [device for device in devices if not device.is_published]
        summary = _published(cards, is_brief=bool(measured and sources))
        lines = [
            *(_fitted(measured, to_finish, as_typed, room - len(summary)) if measured else []),
            *summary,
        ]
    else:
        lines = _fitted(devices, to_finish, as_typed, room)
    _print(lines, stdout)
    if with_tables and sources and command == "show" and len(devices) == 1:
        used = sum(_height(" " * _GUTTER * bool(line.label) + line.text) for line in lines)
        _print_tables_that_fit(devices[0], LINES - used - sum(map(_height, [*hint, *before])))
    for text in hint:
        say(text)


def print_known(
    title: str, statements: Iterable[Statement], console: Console, code_for: DeviceKind | None
) -> None:
    """Print statements during a run, as the answer will. They have code if `code_for` is given."""
    parts: list[_Part] = []
    for statement in statements:
        code = statement.code(code_for) if code_for else []
        if code or not statement.is_second_way:
            parts += _with_code(0, replace(statement, text=without_secrets(statement.text)), code)
    if parts:
        _print(_block(title, 0, parts), console)


def _print(lines: Iterable[_Line], console: Console) -> None:
    for line in lines:
        label = f"{line.label.value:{_GUTTER}}" if line.label else ""
        start = literal("").append(label, line.label and _STYLES.get(line.label, "bold"))
        console.print(start + literal(line.text, line.style), soft_wrap=True)


def _published(cards: Sequence[DeviceResults], *, is_brief: bool) -> list[_Line]:
    """Rank the published cards. Beside the user's devices, they leave the screen to those."""
    if is_brief:
        return [_Line(f"For the {len(cards)} published GPUs here: show --select device=published")]
    notes = (line for text in published.origins(cards) for line in wrapped(text, _width()))
    return [
        _Line(published.TITLE, "bold underline"),
        *map(_Line, [*published.ranking(cards), "", *notes, ""]),
    ]


def _width() -> int:
    return min(COLUMNS, stdout.width)


def _height(text: str) -> int:
    return max(1, math.ceil(cell_len(text) / COLUMNS))


def _fitted(
    devices: Sequence[DeviceResults],
    to_finish: Callable[[Run], str],
    as_typed: Callable[[str], str],
    room: float,
) -> list[_Line]:
    """Lay out as many devices as there is room to name, then their statements by priority."""
    fleet = list(fleet_findings(devices))
    titles = ["Fleet"] * bool(fleet) + [device.name for device in devices]
    outliers = [f.placed(Section.PROBLEMS, Priority.ALWAYS) for f in fleet if f.warning]
    summaries = [f.placed(Section.RESULTS, Priority.ALWAYS) for f in fleet if not f.warning]
    parts = [_part(0, s) for s in [*summaries, *outliers][:_MOST_ON_A_FLEET]]
    answers = [answer_of(device, to_finish) for device in devices]
    # The screen ends with one command: the most pressing of any device.
    steps = [s for answer in answers for s in answer if s.section is Section.NEXT]
    step = min(steps, key=lambda statement: statement.priority, default=None)
    step = step and with_its_files(replace(step, command=as_typed(step.command)), True)
    for block, (device, answer) in enumerate(zip(devices, answers, strict=True), bool(fleet)):
        for statement in (s for s in answer if s.section is not Section.NEXT):
            code = statement.code(device.kind)
            if code and statement.section is not Section.USE and room < math.inf:
                # One screen has room for the first choice's code alone.
                statement, code = replace(statement, text=f"{statement.text} {_CODE_HINT}"), []
            if statement.is_second_way and len(devices) == 1:
                # A second way to apply the advice must not push its grounds off the screen.
                room += 2 * len(code)
            parts += _with_code(block, statement, code)

    def laid_out(kept: list[_Part], blocks: int) -> list[_Line]:
        shown = [part for part in parts if part in kept]
        lines = [line for block in range(blocks) for line in _block(titles[block], block, shown)]
        if len(devices) > 1 and (blocks < len(titles) or len(kept) < len(parts)):
            left = (
                f"{counted(len(titles) - blocks, 'more device')}. " if blocks < len(titles) else ""
            )
            lines.append(_Line(f"{left}For one device's whole answer: show --select device=NAME"))
        if step:
            first, *rest = _part(0, step).lines
            lines += [first._replace(label=Section.NEXT), *rest]
        return lines

    def fits(kept: list[_Part], blocks: int) -> bool:
        # A narrow terminal still gets the main statements, on more lines.
        is_main = len(devices) == 1 and all(part.priority <= Priority.SUPPORTING for part in kept)
        most = room * COLUMNS / _width() if is_main else room
        return sum(_height(x.text) for x in laid_out(kept, blocks)) <= most

    kept = [part for part in parts if part.priority is Priority.ALWAYS]
    blocks = next((count for count in range(len(titles), 0, -1) if fits(kept, count)), 1)
    lesser = sorted((part for part in parts if part not in kept), key=lambda part: part.priority)
    # Several devices get a kind of statement together or not at all.
    kinds = grouped(lesser, lambda p: (p.priority, p.section) if len(devices) > 1 else id(p))
    for more in kinds.values() if blocks == len(titles) else ():
        if fits([*kept, *more], blocks):
            kept += more
        elif more[0].section is Section.SURE and more[0].priority <= Priority.SUPPORTING:
            # Lesser lines in its place would make the answer look whole.
            break
    return laid_out(kept, blocks)


def with_its_files(step: Statement, is_read_here: bool = False) -> Statement:
    """Say which files its command cannot find. A page may be read anywhere."""
    given = (value for flag, value in pairwise(shlex.split(step.command)) if flag in _OF_FILES)
    absent = [x for x in files_among(given) if not (is_read_here and Path(x).expanduser().exists())]
    if absent:
        text = f"{step.text} First give {listed(absent)} a path, which a run does not store."
        return replace(step, text=text)
    return step


def _with_code(block: int, statement: Statement, code: list[str]) -> Iterator[_Part]:
    yield _part(block, statement)
    if code:
        lines = [_Line(), *(_Line(text, "cyan") for text in code), _Line()]
        yield _Part(block, statement.section, Priority.MAIN, lines)


def _part(block: int, statement: Statement) -> _Part:
    lines = [_Line(statement.command, "cyan")] if statement.command else []
    style = "bold" if statement.section is Section.USE else ""
    texts = wrapped(statement.text, max(20, _width() - _GUTTER), first="  " * len(lines))
    lines += [_Line(text, style) for text in texts]
    indented = [lines[0], *(x._replace(text=" " * _GUTTER + x.text) for x in lines[1:])]
    return _Part(block, statement.section, statement.priority, indented)


def _block(title: str, block: int, parts: list[_Part]) -> Iterator[_Line]:
    yield from (_Line(text, "bold underline") for text in wrapped(title, _width()))
    section = None
    for part in (part for part in parts if part.block == block):
        first, *rest = part.lines
        if part.section is not section:
            first = first._replace(label=part.section)
        elif first.text:
            first = first._replace(text=" " * _GUTTER + first.text)
        section = part.section
        yield from (first, *rest)
    yield _Line()


def _print_tables_that_fit(device: DeviceResults, room: int) -> None:
    """Print a small run's tables, as its figures answer it best."""
    if len(device.results) > room:
        return
    width = stdout.width
    try:
        stdout.width = _width()
        with stdout.capture() as captured:
            for table in device_tables(device):
                print_table(table)
            say("")
    finally:
        stdout.width = width
    if captured.get().count("\n") <= room:
        stdout.file.write(captured.get())
