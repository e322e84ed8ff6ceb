"""Pick the runs that still have something to show, from more than would fit in memory."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from hwbench.store.folders import fullness, once_each
from hwbench.store.schema import OUT_OF_BUDGET, Run


@dataclass
class _Holder:
    when: tuple[str, str]
    run: Run


class NewestRuns:
    """Each device's newest run, and the newest to have tried each of its cases."""

    def __init__(self) -> None:
        self._devices: dict[Hashable, dict[Hashable, _Holder]] = {}

    def watching(self, runs: Iterable[Run]) -> Iterator[Run]:
        """Note each run and yield it, so that the caller need not read the files twice."""
        for run in runs:
            holders = self._devices.setdefault(run.header.device.identity, {})
            when = run.header.started, run.header.run_id
            # A skip does not replace an older measurement.
            cases = [
                (key, record.status == "skipped")
                for key, record in run.records.items()
                if record.reason != OUT_OF_BUDGET
            ]
            for case in [None, *cases]:
                if (held := holders.get(case)) is None:
                    holders[case] = _Holder(when, run)
                elif held.when < when or (held.when == when and fullness(held.run) < fullness(run)):
                    held.when, held.run = when, run
            yield run

    @property
    def runs(self) -> list[Run]:
        """Oldest first."""
        held = (holder.run for own in self._devices.values() for holder in own.values())
        return once_each(list({id(run): run for run in held}.values()))


def newest_of(runs: Iterable[Run]) -> list[Run]:
    newest = NewestRuns()
    for _ in newest.watching(runs):
        pass
    return newest.runs
