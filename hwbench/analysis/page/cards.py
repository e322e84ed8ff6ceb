"""A device in brief: what to use on it, and what to beware of."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from hwbench.analysis.findings import findings
from hwbench.results.finding import Finding
from hwbench.results.result import DeviceResults, Result, ids_of
from hwbench.store.schema import FAILURES
from hwbench.topics import all_topics
from hwbench.wording import counted

_TROUBLES: dict[str, Callable[[Result], object]] = {
    "failed": lambda r: r.record.status in FAILURES and not r.record.peer,
    "of peers failed": lambda r: r.record.status in FAILURES and r.record.peer,
    "ran while other work took the cores or the card, and cannot be trusted": lambda r: r.disturbed,
    "ran while the GPU was throttled": lambda r: r.values.get("throttled_pct"),
}


def card_of(device: DeviceResults) -> dict[str, Any]:
    passed = Counter(r.record.provenance for r in device.results if r.record.status == "ok")
    return {
        "passed": passed.most_common(),
        **{key: part(device) for topic in all_topics() for key, part in topic.card.items()},
        "warnings": [asdict(warning) for warning in _warnings(device)],
    }


def _warnings(device: DeviceResults) -> Iterator[Finding]:
    for trouble, applies in _TROUBLES.items():
        if own := [result for result in device.results if applies(result)]:
            yield Finding(f"{counted(len(own), 'case')} {trouble}.", True, tuple(ids_of(own)))
    if pending := len(device.runs[-1].pending):
        yield Finding(f"The newest run did not reach {counted(pending, 'case')}.", warning=True)
    yield from (finding for finding in findings(device) if finding.warning)
