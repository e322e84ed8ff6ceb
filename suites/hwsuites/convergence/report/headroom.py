"""How far each module of a model stays under fp16's limit."""

import math
from typing import NamedTuple

from hwbench.results.result import Result

FP16_LIMIT = 65_504
# With less room than this, other data or later weights may well overflow.
SAFE_HEADROOM = 2
_CURVE = "peaks of "


class Module(NamedTuple):
    name: str
    # The largest magnitudes in fp32, with no loss scale.
    activation: float
    gradient: float
    # Whether fp16 autocast gives its output in fp16.
    is_fp16: bool


def curve_name(module: str) -> str:
    return _CURVE + module


def headroom(peak: float) -> float:
    return FP16_LIMIT / peak if peak else math.inf


def modules_of(result: Result) -> list[Module]:
    """Those that autocast narrows come first, and among them the nearest to the limit."""
    found = [
        Module(name.removeprefix(_CURVE), values[0], values[1], bool(values[2]))
        for name, values in result.record.curves.items()
        if name.startswith(_CURVE) and len(values) >= 3
    ]
    return sorted(found, key=lambda module: (not module.is_fp16, -module.activation))
