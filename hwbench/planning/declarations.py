"""Check the metrics that a benchmark declares, and complete the declaration that a run stores."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, get_args

from hwbench.errors import quote
from hwbench.results import common
from hwbench.results.numbers import NAMED_FORMATS, is_a_format
from hwbench.results.report import built_in_declaration
from hwbench.results.specs import ENGINE_METRICS, unjudged, with_interval
from hwbench.store.schema import Better, Declaration, MetricSpec


def to_spec(name: str, given: Any) -> MetricSpec:
    """Raises a ValueError for a mistake. A stored spec is not checked, and cannot raise."""
    if isinstance(given, MetricSpec):
        spec = given
        for part in ("unit", "heading", "meaning", "format"):
            if not isinstance(value := getattr(spec, part), str):
                raise ValueError(f"the {part} of metric {name!r} must be text, not {quote(value)}")
    elif isinstance(given, tuple | list) and len(given) == 2:
        spec = MetricSpec(*given)
    else:
        raise ValueError(
            f"metric {name!r} needs a MetricSpec or a pair such as ('ms', 'lower'), "
            f"not {quote(given)}"
        )
    if spec.better not in get_args(Better):
        raise ValueError(f"metric {name!r} must be better 'lower', 'higher' or 'neither'")
    if spec.format and not is_a_format(spec.format):
        raise ValueError(
            f"metric {name!r} has the unknown format {quote(spec.format)}. Give one such as '.2f', "
            f"'+.1e' or '.0%', with no width and under 20 digits, or {', '.join(NAMED_FORMATS)}"
        )
    if not isinstance(spec.judged, bool | None):
        raise ValueError(f"judged must be True or False for metric {name!r}")
    if spec.judged and spec.better == "neither":
        raise ValueError(f"metric {name!r} can only be judged if it is better 'lower' or 'higher'")
    return spec


def completed(
    built_in: str | None, specs: Mapping[str, MetricSpec], ratios: Iterable[str]
) -> Declaration:
    """With the specs of a benchmark's ratios, and with what its report says if it has one."""
    metrics: dict[str, MetricSpec] = {}
    for ratio in ratios:
        if ratio not in ENGINE_METRICS:
            spec = common.RATIOS.get(ratio, unjudged("x", "higher"))
            metrics |= with_interval(ratio + "{}", spec)
    known = built_in_declaration(built_in)
    return replace(known, metrics={**metrics, **specs, **known.metrics})
