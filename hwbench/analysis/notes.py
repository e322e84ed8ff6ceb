"""What a reader must know about the rows of a table before trusting them."""

from collections.abc import Iterator, Sequence

from hwbench.results import common
from hwbench.results.report import report_of
from hwbench.results.result import Result
from hwbench.store.schema import origin_in
from hwbench.wording import first_few

_CASES_NAMED_PER_NOTE = 3
_FLAGS = {
    "throttled_pct": "sampled while the GPU was throttled",
    "host_bound_pct": "device time includes waiting for the host",
    "other_processes": "(!) other processes were using the card",
    "serves_a_display": "the card also serves a display, so keep the screen still during a run",
}


def notes_on(results: Sequence[Result]) -> list[str]:
    affected: dict[str, list[str]] = {}
    # A label that all the rows share says nothing, and a fine-tuning job's is long.
    is_shared = len(results) > 1 and len({result.label for result in results}) == 1
    for result in results:
        label = "" if is_shared else result.label
        for remark in remarks_on(result):
            variant = report_of(result.built_in).variant(result)
            affected.setdefault(remark, []).append(f"{label} {variant}".strip())
    return [
        f"{first_few(cases, _CASES_NAMED_PER_NOTE)}: {remark}" for remark, cases in affected.items()
    ]


def remarks_on(result: Result) -> Iterator[str]:
    record, values = result.record, result.values
    if record.status != "ok":
        yield f"{record.status}: {record.reason}"
    yield from (remark for flag, remark in _FLAGS.items() if values.get(flag))
    if values.get("throttle_reasons", "none") != "none":
        yield f"under steady load, held back by: {values['throttle_reasons']}"
    if values.get("other_workers"):
        yield "other GPUs' workers shared the host, which can lengthen wall times"
    if values.get("power_includes_preparation"):
        yield "? marks power and energy that include the untimed preparation of each call"
    elif values.get("power_reliable") is False:
        yield "? marks power from a shared card, or from too short a power_s or --budget"
    if record.excess_wait_pct > 0:
        yield "(!) other work took the cores, so do not trust these: run them again"
    if result.number("ceiling_low_pct") > 100:
        yield "over 100%: it beat the probe that sets the ceiling, so the true one is higher"
    elif result.number("ceiling_pct") >= 100.5:
        yield "over 100% by noise: it is level with the probe that sets the ceiling"
    if record.provenance == "imported" and (origin := origin_in(record.details)):
        yield f"imported from {'; '.join(origin)}"
    if result.superseded:
        yield f"from an earlier run ({result.day}), so compare its ratios and not its times"
    yield from report_of(result.built_in).remarks(result)
    yield from common.remarks(result)
