"""A former name of what `hwbench.accelerators` offers. New code asks that package."""

from collections.abc import Callable
from importlib import import_module


def peak_extra_bytes(run: Callable[[], object], device: str) -> int:
    return int(import_module("hwbench.accelerators").accelerator_of(device).peak_extra_bytes(run))
