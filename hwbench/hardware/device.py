"""Former names of what `hwbench.accelerators` offers. New code asks that package."""

from importlib import import_module
from typing import Any

from hwbench.store.schema import Device

_accelerators = import_module("hwbench.accelerators")


def available_devices() -> list[Device]:
    return list(_accelerators.available_devices())


def cache_bytes(spec: str) -> int:
    return int(_accelerators.accelerator_of(spec).cache_bytes())


def card_of(spec: str) -> Any:
    return _accelerators.accelerator_of(spec).card
