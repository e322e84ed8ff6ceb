"""Schema objects to and from lines of strict JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from cattrs.preconf.json import make_converter

from hwbench.store.schema import AxisValue, Header, Record

T = TypeVar("T", Header, Record)


def spell_float(value: float) -> float | str:
    """JSON has no NaN or infinity, and null means "not measured"; `float()` reads these back."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def spell_floats(value: Any) -> Any:
    """Within lists and mappings too."""
    if isinstance(value, Mapping):
        return {name: spell_floats(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(spell_floats, value))
    return spell_float(value) if isinstance(value, float) else value


_converter = make_converter()
_converter.register_unstructure_hook(float, spell_float)
_converter.register_unstructure_hook(AxisValue, spell_floats)
# Most of a long history is samples and metrics. These hooks spare a dispatch for each number.
_converter.register_structure_hook_func(
    lambda kind: kind == list[float], lambda values, _: list(map(float, values))
)
_converter.register_structure_hook_func(
    lambda kind: kind == float | None, lambda value, _: None if value is None else float(value)
)


def encode(item: Header | Record) -> str:
    return json.dumps(_converter.unstructure(item), allow_nan=False, separators=(",", ":")) + "\n"


def decode(fields: dict[str, Any], kind: type[T]) -> T:
    """Keys that this version does not know are skipped."""
    return _converter.structure(fields, kind)
