"""Narrow stored results by `--select`."""

from collections.abc import Sequence
from dataclasses import replace

from hwbench.errors import InputError, choose, quote
from hwbench.results.result import DeviceResults, Result

DEVICE = "device"


def parse_selections(selections: Sequence[str]) -> dict[str, list[str]]:
    """Two selections of one axis add up. Letter case counts for nothing."""
    wanted: dict[str, list[str]] = {}
    for selection in selections:
        name, _, listed = selection.partition("=")
        name = name.strip().casefold()
        # A device's name has commas of its own.
        given = [value.strip() for value in ([listed] if name == DEVICE else listed.split(","))]
        if not any(given):
            raise InputError(
                f"--select {quote(selection)}: write it as in --select dtype=fp32,bf16"
            )
        wanted.setdefault(name, []).extend(filter(None, given))
    return wanted


def selected(devices: Sequence[DeviceResults], wanted: dict[str, list[str]]) -> list[DeviceResults]:
    """A device is chosen by any part of its name."""
    kept = list(devices)
    if parts := wanted.get(DEVICE):
        for part in parts:
            if not any(_is_called(device, part) for device in devices):
                names = "; ".join(device.name for device in devices)
                raise InputError(f"no device's name has {quote(part)} in it. They are: {names}")
        kept = [device for device in kept if any(_is_called(device, part) for part in parts)]
    rows = [_selectable(result) for device in kept for result in device.results]
    axes = dict.fromkeys([DEVICE, "benchmark", "status", *(name for row in rows for name in row)])
    for given, values in (pair for pair in wanted.items() if pair[0] != DEVICE):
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
    """A number can be spelt in several ways."""
    if not present:
        raise InputError(f"no case has a {axis}: these runs hold no result yet")
    try:
        return present[present.index(float(given))]
    except ValueError:
        return choose(given, present, axis)
