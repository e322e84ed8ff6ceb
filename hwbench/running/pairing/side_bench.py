"""Inside one side's worker: hold a group ready, and take each sample when the driver asks."""

import gc
import statistics
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hwbench.planning.protocol import REGISTRY, STORED, USER_MODELS, USER_WORKLOADS, Timed
from hwbench.running import metrics, passes, records
from hwbench.running.checking import Checked, set_up_again
from hwbench.running.measuring import Bench
from hwbench.running.pairing.rounds import WAKING_S, Sample
from hwbench.running.tasks import ENGINE, Activity, Failure, GroupTask
from hwbench.store.schema import CaseKey, Device, Metric, Record
from hwbench.timing.contention import CpuWait
from hwbench.tracking.units import depends_on_a_clock


class SideBench(Bench):
    """The other side is the reference, so there is no ceiling and no control."""

    _held: dict[CaseKey, Checked]
    _task: GroupTask

    def __init__(self, device: Device, activity: Activity) -> None:
        super().__init__(device, activity)
        if card := self._accelerator.card:
            # The other side is frozen, but keeps its context.
            card.own_processes = 2

    def hold(self, task: GroupTask, with_check: bool) -> list[Record] | Failure:
        """Set the cases up. Returns the records of those that have nothing to time."""
        self._task, self._held = task, {}
        return self._blaming(partial(self._hold, task, with_check))

    def _hold(self, task: GroupTask, with_check: bool) -> list[Record]:
        USER_MODELS.update(task.models)
        USER_WORKLOADS.update(task.workloads)
        shared: dict[Hashable, Any] = {STORED: task.stored}
        if task.earlier:
            passed, done = [], list[Record]()
            for index, case in enumerate(task.cases):
                self._activity.enter(index)
                passed.append(set_up_again(case, self._accelerator, shared, index, with_check))
            self._activity.enter(ENGINE)
        else:
            passed, done = self._check_all(task.cases, task.settings, shared)
        self._held = {own.case.key: own for own in passed if isinstance(own.work, Timed)}
        return done + [records.checked_record(c) for c in passed if c.case.key not in self._held]

    def sample(self, key: CaseKey, calls: int) -> Sample | Failure:
        """The middle one of so many readings."""

        def one() -> Sample:
            waits: list[CpuWait] = []
            reading = self._read(self._held[key], lambda: waits.append(CpuWait()))
            return Sample(reading, waits[-1].percent_of(self._device.threads))

        def middle() -> Sample:
            awake_at = time.monotonic() + WAKING_S
            while calls > 1 and time.monotonic() < awake_at:
                self._read(self._held[key])
            taken = [one() for _ in range(calls)]
            return sorted(taken, key=lambda sample: sample.reading.seconds)[calls // 2]

        return self._blaming(middle)

    def records_of(self, taken: Mapping[CaseKey, Sequence[Sample]]) -> list[Record] | Failure:
        """Each with this pass's samples after those of the earlier ones."""

        def pooled() -> list[Record]:
            cases = [self._held[key] for key in taken]
            found = [self._pooled(own, taken[own.case.key]) for own in cases]
            return records.with_ratios(cases, found) if cases else []

        return self._blaming(pooled)

    def release(self) -> None:
        """The other side may need the memory."""
        self._held = {}
        gc.collect()
        self._accelerator.free_memory()

    def _pooled(self, checked: Checked, taken: Sequence[Sample]) -> Record:
        readings = [sample.reading for sample in taken]
        earlier = self._task.earlier.get(checked.case.key)
        specs = REGISTRY[checked.case.benchmark].specs
        # A time that the check takes itself varies like any other, so each pass's value is kept.
        clocked = {
            name: [metric.value] * len(readings)
            for name, metric in checked.metrics.items()
            if name in specs and depends_on_a_clock(metric.unit) and metric.value is not None
        }
        samples = passes.pooled_samples(clocked | metrics.samples_of(readings), earlier)
        waited: dict[str, Metric] = {}
        if waits := [own.cpu_wait_pct for own in taken if own.cpu_wait_pct is not None]:
            waited["cpu_wait_pct"] = passes.pooled_wait(statistics.mean(waits), earlier)
        if earlier is None:
            checked.metrics.update(waited)
            return records.timed_record(checked, samples, self._device)

        kept: dict[str, Metric] = {
            name: metric
            for name, metric in earlier.metrics.items()
            if name in specs or name == "peak_extra_bytes"
        }
        for name in clocked.keys() & samples.keys() & kept.keys():
            kept[name] = replace(kept[name], value=statistics.median(samples[name]))
        newest = records.timed_record(replace(checked, metrics=kept), samples, self._device)
        return replace(earlier, metrics=earlier.metrics | newest.metrics | waited, samples=samples)
