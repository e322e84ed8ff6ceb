"""Bring a metric's unit to the one in which it is compared."""

from functools import cache

_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3, "min": 6e4}
_DECIMAL = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_BINARY = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_AMOUNTS = {
    **{unit: ("ms", factor) for unit, factor in _MILLISECONDS.items()},
    **{f"{prefix}B": ("B", factor) for prefix, factor in (_DECIMAL | _BINARY).items()},
    **{f"{p}{unit}": (unit, factor) for unit in ("FLOP", "ops") for p, factor in _DECIMAL.items()},
}


@cache
def normalised(unit: str) -> tuple[str, float]:
    """The common unit, and the factor that leads to it. An unknown unit only matches itself."""
    amount, _, per = (part.strip() for part in unit.partition("/"))
    common, factor = _AMOUNTS.get(amount, (amount, 1.0))
    if per in _MILLISECONDS:
        return f"{common}/s", factor * 1e3 / _MILLISECONDS[per]
    return (f"{common}/{per}" if per else common), factor


@cache
def depends_on_a_clock(common_unit: str) -> bool:
    return common_unit == "ms" or common_unit.startswith("ms/") or common_unit.endswith("/s")
