"""Take a run through its pending groups, handing each result on as it arrives.

Where pages and code happen to land, and what the neighbours are doing, moves a time by more than
its samples vary. So each pass has new buffers and a moment of its own, and processes take turns.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product

from hwbench.device_kinds import kind_of
from hwbench.hardware.host import free_host_memory
from hwbench.planning.cases import group_cases
from hwbench.planning.protocol import REGISTRY
from hwbench.running import events
from hwbench.running.records import bare_record, inputs_for, passes_in
from hwbench.running.worker import CEILING, Failure, GroupTask, Worker, WorkerError
from hwbench.store.schema import (
    NOT_YET_TIMED,
    OUT_OF_BUDGET,
    CaseKey,
    Device,
    PlannedCase,
    Record,
    Run,
    Settings,
)

_POLL_S = 0.5
# Of a group's share of a budget, the part left to sampling; set-up and checks take the rest.
_SAMPLING_SHARE = 0.5
# Starting a process takes as long as a pass of the `nightly` preset, so each one does several.
_PROCESSES = 4
# Room for a further worker with torch and a small model, which take about a third of this.
_WORKER_BYTES = 3 << 29


@dataclass(eq=False)
class Turn:
    """One worker's time on the host, for one group."""

    alone: bool
    workers: int
    begun: bool = False
    # The most that were at work together with this one.
    other_workers: int = 0

    def share_of(self, device: Device) -> Device:
        """Divide the threads: a set-up on every core would hold up the others' launches."""
        if self.alone:
            return device
        return replace(device, threads=max(1, device.threads // self.workers))

    def noted_in(self, record: Record, earlier: Record | None) -> Record:
        """Note the other workers. `earlier` has the passes whose samples the record took in."""
        if self.workers == 1 or record.status != "ok":
            return record
        before = int(earlier.details.get("other_workers", 0)) if earlier else 0
        most = max(before, self.other_workers)
        return replace(record, details=record.details | {"other_workers": most})


class SharedHost:
    """Grants the workers of several GPUs their turns, in the order of asking, so none is starved.

    Device time is taken behind a blocking kernel, so a busy host does not lengthen it. Launches,
    copies and steps on the CPU use the cores, memory and buses that all the cards have in common.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._changed = threading.Condition()
        self._turns: list[Turn] = []

    @contextmanager
    def turn(self, *, alone: bool, on_wait: Callable[[], None]) -> Iterator[Turn]:
        turn = Turn(alone, self._workers)
        with self._changed:
            self._turns.append(turn)
        try:
            while not self._begin(turn):
                on_wait()
            yield turn
        finally:
            with self._changed:
                self._turns.remove(turn)
                self._changed.notify_all()

    def _begin(self, turn: Turn) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_due(turn), _POLL_S):
                return False
            turn.begun = True
            working = [other for other in self._turns if other.begun]
            for other in working:
                other.other_workers = max(other.other_workers, len(working) - 1)
            return True

    def _is_due(self, turn: Turn) -> bool:
        ahead = self._turns[: self._turns.index(turn)]
        return not ahead or not any(other.alone for other in (turn, *ahead))


class Driver:
    def __init__(
        self, run: Run, device: Device, worker: Worker, host: SharedHost, outbox: events.Outbox
    ) -> None:
        self._run, self._device, self._worker, self._outbox = run, device, worker, outbox
        # Groups that run side by side have a thread each.
        self._records_lock = threading.Lock()
        self._id, self._settings = run.header.run_id, run.header.plan.settings
        self._turn = partial(host.turn, on_wait=outbox.require_reader)
        self._pending = {case.key for case in run.pending}
        self._without_ceiling: set[str] = set()
        # The timed records that are waiting for more passes.
        self._earlier: dict[CaseKey, Record] = {}

    def finish(self, deadline: float) -> None:
        """Run what is pending, until `deadline` on the monotonic clock, and stop the worker."""
        try:
            self._run_passes(deadline)
        except WorkerError as error:
            self._outbox.send(events.Setback(f"{self._device.spec}: {error}"))
        self._stop_worker()

    def _stop_worker(self) -> None:
        # Giving its memory back is work for the host too.
        with self._turn(alone=False):
            self._worker.stop()

    def _run_passes(self, deadline: float) -> None:
        groups = [
            # Timed cases of an unfinished group run again, unstored, so that ratios stay paired.
            [c for c in group if c.key in self._pending or self._run.records[c.key].status == "ok"]
            for group in group_cases(self._run.header.plan.cases)
            if self._has_pending(group)
        ]
        passes = self._settings.passes
        batches = list(self._batches(groups))
        for done, (number, batch) in enumerate(product(range(passes), batches)):
            process, last_process = (_PROCESSES * each // passes for each in (number, number - 1))
            if batch is batches[0] and number and process != last_process:
                self._stop_worker()
            if len(batch) > 1:
                self._visit_side_by_side(batch, deadline)
            elif self._has_pending(batch[0]):
                self._visit(batch[0], deadline, visits_left=passes * len(batches) - done)
        # When the budget has run out, fewer passes are better than none.
        self._store(self._earlier.values())
        kept = {key for key, record in self._run.records.items() if record.status == "ok"}
        unreached = (case for case in self._run.pending if case.key not in kept)
        self._store(bare_record(case, "skipped", OUT_OF_BUDGET) for case in unreached)

    def _has_pending(self, cases: list[PlannedCase]) -> bool:
        return any(case.key in self._pending for case in cases)

    def _batches(self, groups: list[list[PlannedCase]]) -> Iterator[list[list[PlannedCase]]]:
        """Gather the neighbouring groups that may run side by side. Any other is alone.

        Runs that will be compared keep their number of threads, on which a loss's last bits depend.
        """
        has_cores = kind_of(self._device).is_host and self._settings.passes == 1

        def overlaps(group: list[PlannedCase]) -> bool:
            return has_cores and all(REGISTRY[c.benchmark].overlaps(c.axes) for c in group)

        for together, neighbours in groupby(groups, overlaps):
            batch = list(neighbours)
            yield from [batch] if together else ([group] for group in batch)

    def _visit_side_by_side(self, groups: list[list[PlannedCase]], deadline: float) -> None:
        """Share the groups among workers of one thread each. The further ones end with them."""
        waiting, device = deque(groups), replace(self._device, threads=1)

        def work(worker: Worker) -> None:
            try:
                while time.monotonic() < deadline and (cases := _next_of(waiting)):
                    self._outbox.send(events.GroupStarted(self._id, list(cases)))
                    self._measure(worker, device, cases, self._settings, turn, deadline)
            finally:
                # After an error, the others begin nothing new.
                waiting.clear()

        def help_out() -> None:
            with self._worker.another() as worker:
                work(worker)

        room = free_host_memory() // _WORKER_BYTES
        further = min(self._device.threads - 1, len(groups) - 1, room)
        with self._turn(alone=True) as turn, ThreadPoolExecutor(len(groups)) as pool:
            helpers = [pool.submit(help_out) for _ in range(further)]
            work(self._worker)
            for helper in helpers:
                helper.result()
            self._outbox.wait_until_read()

    def _visit(self, cases: list[PlannedCase], deadline: float, visits_left: int) -> None:
        """Wait for the group's turn on the host, and give it its share of the budget."""
        benchmark = REGISTRY[cases[0].benchmark]
        end = math.inf if benchmark.outlasts_budget else deadline
        if time.monotonic() >= end:
            return
        with self._turn(alone=benchmark.host_clock or benchmark.host_bound) as turn:
            if time.monotonic() >= end:
                return
            self._outbox.send(events.GroupStarted(self._id, list(cases)))
            share = _SAMPLING_SHARE * max(0, deadline - time.monotonic()) / visits_left
            share /= turn.workers if turn.alone else 1
            settings = replace(
                self._settings,
                sample_s=min(self._settings.sample_s, share),
                power_s=min(self._settings.power_s, share / len(cases)),
            )
            self._measure(self._worker, turn.share_of(self._device), cases, settings, turn, end)
            # Drawing a conclusion from the records must not take a core from the next group.
            self._outbox.wait_until_read()

    def _measure(
        self,
        worker: Worker,
        device: Device,
        cases: list[PlannedCase],
        settings: Settings,
        turn: Turn,
        deadline: float,
    ) -> None:
        """Start again after each failure. Only the cases that need more passes stay in the list."""
        benchmark = REGISTRY[cases[0].benchmark]
        while self._has_pending(cases):
            with self._records_lock:
                inputs = inputs_for(cases[0], self._run)
            task = GroupTask(
                device,
                cases,
                settings,
                # A twin would keep the reader of such a benchmark waiting.
                with_noise=self._run.noise is None and not benchmark.outlasts_budget,
                with_ceiling=benchmark.name not in self._without_ceiling,
                inputs=inputs,
                earlier={c.key: self._earlier[c.key] for c in cases if c.key in self._earlier},
            )
            on_news = partial(self._hear, turn)
            reply = worker.measure(task, deadline, self._outbox.require_reader, on_news)
            if not isinstance(reply, Failure):
                self._pool([turn.noted_in(new, task.earlier.get(new.key)) for new in reply])
                cases[:] = [case for case in cases if case.key in self._earlier]
                return
            if reply.reason == OUT_OF_BUDGET:
                return
            if reply.culprit == CEILING:
                lost = "its control or a ceiling" if benchmark.always_controlled else "a ceiling"
                text = f"{benchmark.name} goes on without {lost}: {reply.reason}"
                self._outbox.send(events.Notice(text))
                self._without_ceiling.add(benchmark.name)
            elif reply.culprit >= 0:
                self._store([bare_record(cases.pop(reply.culprit), reply.status, reply.reason)])
            else:
                raise WorkerError(f"the worker failed between cases: {reply.reason}")

    def _hear(self, turn: Turn, news: str | Record) -> None:
        if isinstance(news, str):
            self._outbox.send(events.Advanced(self._id, news))
        else:
            self._store([turn.noted_in(news, None)])

    def _pool(self, records: list[Record]) -> None:
        """Keep the records that lack a pass, and store the others."""
        for record in (record for record in records if record.kind == "case"):
            if 0 < passes_in(record) < self._settings.passes:
                self._earlier[record.key] = record
            else:
                self._earlier.pop(record.key, None)
        self._store(record for record in records if self._earlier.get(record.key) is not record)

    def _store(self, records: Iterable[Record]) -> None:
        new = [record for record in records if record.kind != "case" or record.key in self._pending]
        for record in new:
            with self._records_lock:
                self._run.add(record)
            if record.kind == "case" and record.reason != NOT_YET_TIMED:
                self._pending.discard(record.key)
        self._outbox.send(events.Measured(self._id, new))


def _next_of(waiting: deque[list[PlannedCase]]) -> list[PlannedCase]:
    """Take one in a single step, as another thread may take the last."""
    with suppress(IndexError):
        return waiting.popleft()
    return []
