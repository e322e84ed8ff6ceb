"""Schema objects to and from lines of strict JSON."""

import json
import math
from typing import Any, TypeVar

from cattrs.preconf.json import make_converter

from hwbench.store.schema import AxisValue, Header, Record

T = TypeVar("T", Header, Record)


def spell_float(value: float) -> float | str:
    """JSON has no NaN or infinity, and null means "not measured"; `float()` reads these back."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


_converter = make_converter()
_converter.register_unstructure_hook(float, spell_float)
_converter.register_unstructure_hook(AxisValue, lambda v: spell_float(v) if type(v) is float else v)


def encode(item: Header | Record) -> str:
    return json.dumps(_converter.unstructure(item), allow_nan=False, separators=(",", ":")) + "\n"


def decode(fields: dict[str, Any], kind: type[T]) -> T:
    """Keys that this version does not know are skipped."""
    return _converter.structure(fields, kind)
