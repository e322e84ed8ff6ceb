"""`hwbench show` and `hwbench advise`: the answer from stored runs, narrowed by `--select`."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hwbench.analysis.latest import read_devices
from hwbench.cli.answer import print_answer
from hwbench.cli.details import print_details
from hwbench.cli.terminal import paragraph, say
from hwbench.collecting import without_collections
from hwbench.errors import InputError, choose, quote
from hwbench.planning.cases import split_selection
from hwbench.results.result import DeviceResults, Result
from hwbench.store.files import own_name
from hwbench.store.folders import command_to_finish
from hwsuites.convergence.report.advice import advise
from hwsuites.convergence.report.reasons import reasons_for

_DEVICE = "device"


@without_collections()
def show_runs(path: Path, selections: Sequence[str], *, details: bool) -> None:
    wanted = _parse_selections(selections)
    devices = _selected(read_devices([path]), wanted)
    if wanted.keys() - {_DEVICE}:
        # Advice from a part of the evidence would mislead.
        print_details(devices, command_to_finish, whole=False)
        return
    options = [word for each in selections for word in ("--select", each)]
    _answer(devices, [path], "show", options, details=details)
    if details:
        print_details(devices, command_to_finish)


@without_collections()
def advise_on(paths: Sequence[Path], *, details: bool) -> None:
    devices = read_devices(paths)
    _answer(devices, paths, "advise", [], details=details)
    for device in devices if details else ():
        for advice in advise(device):
            say("")
            paragraph(f"{device.name}: {advice.subject}", "bold underline")
            for title, items in reasons_for(advice, device):
                paragraph(title, "bold")
                for item in items:
                    paragraph(f"- {item}")


def _answer(
    devices: Sequence[DeviceResults],
    paths: Sequence[Path],
    command: str,
    options: Sequence[str],
    *,
    details: bool,
) -> None:
    page = f"Page: {_page(devices, paths)}"
    sources: list[Path | str] = [] if details else [*paths, *options]
    print_answer(devices, command_to_finish, sources, before=[page], command=command)
    say(page)


def _page(devices: Sequence[DeviceResults], paths: Sequence[Path]) -> str:
    """Name the page that a run wrote if it holds all of this, or else say how to make one."""
    files = [run.path for device in devices for run in device.runs]
    if len(files) == 1 and files[0] and (page := own_name(files[0].with_suffix(".html"))).is_file():
        return str(page.resolve())
    return "make it with " + shlex.join(
        ["hwbench", "dashboard", *map(str, paths), "--out", "page.html"]
    )


def _parse_selections(selections: Sequence[str]) -> dict[str, list[str]]:
    """Gather the values by axis. Two selections of one add up, in any letter case."""
    wanted: dict[str, list[str]] = {}
    for selection in selections:
        name, whole, values = split_selection(selection)
        name = name.strip().casefold()
        # A device's name has commas of its own.
        given = [whole] if name == _DEVICE else values
        wanted.setdefault(name, []).extend(value.strip() for value in given)
    return wanted


def _selected(
    devices: Sequence[DeviceResults], wanted: dict[str, list[str]]
) -> list[DeviceResults]:
    """Keep the selected devices and results. A device is chosen by any part of its name."""
    kept = list(devices)
    if parts := wanted.get(_DEVICE):
        for part in parts:
            if not any(_is_called(device, part) for device in devices):
                names = "; ".join(device.name for device in devices)
                raise InputError(f"no device's name has {quote(part)} in it. They are: {names}")
        kept = [device for device in kept if any(_is_called(device, part) for part in parts)]
    rows = [_selectable(result) for device in kept for result in device.results]
    axes = dict.fromkeys([_DEVICE, "benchmark", "status", *(name for row in rows for name in row)])
    for given, values in (pair for pair in wanted.items() if pair[0] != _DEVICE):
        axis = choose(given, axes, "axis")
        present = dict.fromkeys(row[axis] for row in rows if axis in row)
        chosen = [_chosen(value, list(present), axis) for value in values]
        narrowed = (
            replace(d, results=[r for r in d.results if _selectable(r).get(axis) in chosen])
            for d in kept
        )
        kept = [device for device in narrowed if device.results]
    if not kept:
        together = " ".join(f"{axis}={','.join(values)}" for axis, values in wanted.items())
        raise InputError(f"no case has all of {together}. Select fewer")
    return kept


def _is_called(device: DeviceResults, part: str) -> bool:
    names = device.name, device.hardware.device_class, device.hardware.spec
    return any(part.casefold() in name.casefold() for name in names)


def _selectable(result: Result) -> dict[str, object]:
    record = result.record
    return {**record.axes, "benchmark": record.benchmark, "status": record.status}


def _chosen(given: str, present: list[object], axis: str) -> object:
    """Find the value that is meant. A number can be spelt in several ways."""
    if not present:
        raise InputError(f"no case has a {axis}: these runs hold no result yet")
    try:
        return present[present.index(float(given))]
    except ValueError:
        return choose(given, present, axis)
