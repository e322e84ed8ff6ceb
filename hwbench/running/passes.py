"""Pool a case's samples over several passes through a suite.

Where pages and code happen to land, and what the neighbours are doing, moves a time by more than
its samples vary. So each pass has new buffers and a moment of its own, and processes take turns.
"""

import statistics
from collections.abc import Iterable

from hwbench.running.metrics import Samples
from hwbench.store.schema import ON_HALF, CaseKey, Metric, PlannedCase, Record

# Starting a process takes as long as a pass of the `nightly` preset, so each one does several.
_PROCESSES = 4


def passes_in(record: Record | None) -> int:
    return len(set(record.samples.get("pass", ()))) if record else 0


def pooled_samples(samples: Samples, earlier: Record | None, on_half: Samples | None) -> Samples:
    """Number this pass's rounds, and put them after the others. A series with a gap is left out.

    Those on half of the threads have their own numbers, since a pass may have none.
    """
    number, before = passes_in(earlier) + 1.0, earlier.samples if earlier else {}

    def numbered(own: Samples) -> Samples:
        return own | {"pass": [number] * len(own["time_ms"])}

    pooled = {name: values for name, values in before.items() if name.startswith(ON_HALF)}
    for name, values in numbered(on_half).items() if on_half else ():
        pooled[ON_HALF + name] = pooled.get(ON_HALF + name, []) + values
    whole = ((n, values) for n, values in numbered(samples).items() if n in before or not earlier)
    return {name: before.get(name, []) + values for name, values in whole} | pooled


def pooled_wait(percent: float, earlier: Record | None) -> Metric:
    before = earlier and earlier.metrics.get("cpu_wait_pct")
    shares = [before.value or 0.0] * passes_in(earlier) if before else []
    return Metric(statistics.mean([*shares, percent]), "%", "lower")


class Pool:
    """The driver's store of timed records that are waiting for more passes."""

    def __init__(self, passes: int) -> None:
        self._passes = passes
        self._waiting: dict[CaseKey, Record] = {}

    def needs_a_new_process(self, passes_done: int) -> bool:
        turns = (_PROCESSES * done // self._passes for done in (passes_done - 1, passes_done))
        return passes_done > 0 and len(set(turns)) > 1

    def finished(self, records: Iterable[Record]) -> list[Record]:
        """Keep the records that lack a pass, and return the others."""
        done = []
        for record in records:
            if record.kind == "noise":
                done.append(record)
            elif 0 < passes_in(record) < self._passes:
                self._waiting[record.key] = record
            else:
                self._waiting.pop(record.key, None)
                done.append(record)
        return done

    def waiting(self, cases: Iterable[PlannedCase]) -> dict[CaseKey, Record]:
        return {case.key: self._waiting[case.key] for case in cases if case.key in self._waiting}

    def cut_short(self) -> list[Record]:
        """When the budget has run out, fewer passes are better than none."""
        return list(self._waiting.values())
