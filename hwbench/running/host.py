"""Do a job on this host, with one worker for each device, all at the same time."""

import time
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from hwbench.device_kinds import kind_of
from hwbench.errors import InputError
from hwbench.running.driver import Driver
from hwbench.running.dry_run import durations, left_out
from hwbench.running.events import (
    Advanced,
    Begun,
    Event,
    GroupStarted,
    Measured,
    Notice,
    Outbox,
    Setback,
    merged,
)
from hwbench.running.headers import Launch, require_same_code, with_code
from hwbench.running.jobs import Job, assign, why_unusable
from hwbench.running.sharing import SharedHost
from hwbench.running.sources import ImportedCode
from hwbench.running.worker import Worker, WorkerError
from hwbench.store.schema import Device, PlannedCase, Record, Run


def work_on(job: Job) -> Generator[Event, None, None]:
    """Whatever refuses the job does so before the first event."""
    deadline = time.monotonic() + job.seconds
    with ExitStack() as stack:
        first = stack.enter_context(Worker(job.modules))
        machine = first.describe_machine()
        code = ImportedCode(job.plan, job.modules, libraries=machine.packages)
        assigned = assign(job, machine)
        for run, _ in assigned:
            if isinstance(job.work, Launch):
                run.header = with_code(run.header, code)
            else:
                require_same_code(run.header, code.sources)
        if job.requirements and assigned:
            # Not a worker that measures: a user's module may do anything to its process.
            with Worker([]) as inspector:
                for require in job.requirements:
                    require(job.plan, inspector.call)
        workers = [first, *(stack.enter_context(Worker(job.modules)) for _ in assigned[1:])]
        tried = [(*pair, worker) for pair, worker in zip(assigned, workers, strict=False)]
        problems = _unusable([own[1:] for own in tried])
        if problems and len(problems) == len(assigned):
            raise InputError(". ".join(problems.values()))
        yield from map(Setback, problems.values())
        yield from map(Notice, code.warnings if assigned else [])
        usable = [own for own in tried if own[1].spec not in problems]
        for run, device, worker in usable:
            yield _dry_run(run, device, worker) if job.dry_run else Begun(run.header, device)
        if job.dry_run:
            return
        host = SharedHost(len(usable))
        yield from merged([partial(_finish, *own, host, deadline) for own in usable])
        if changed := code.changed():
            yield Notice(
                f"{', '.join(changed)} changed during the run, so some results may not be of the "
                "code that it records. Run it again"
            )


def _dry_run(run: Run, device: Device, worker: Worker) -> Begun:
    reasons = worker.call(partial(left_out, run.header.plan, run.pending, device))
    running = [case for case in run.pending if case.key not in reasons]
    seconds = worker.call(partial(durations, running, device))
    return Begun(run.header, device, left_out=reasons, durations=seconds)


def _unusable(pairs: list[tuple[Device, Worker]]) -> dict[str, str]:
    """Why each card cannot run a kernel, for those that cannot. All are tried at once."""
    problems = {}

    def try_card(device: Device, worker: Worker, outbox: Outbox) -> None:
        if failure := worker.try_device(device, outbox.require_reader):
            problems[device.spec] = why_unusable(device, failure.reason)

    cards = [(device, worker) for device, worker in pairs if not kind_of(device).is_host]
    for _ in merged([partial(try_card, *pair) for pair in cards]):
        pass
    return problems


def _finish(
    run: Run, device: Device, worker: Worker, host: SharedHost, deadline: float, outbox: Outbox
) -> None:
    # The reader of the events keeps the original up to date, in its own thread.
    own = Run(run.header, dict(run.records), run.noise)
    try:
        Driver(own, device, worker, host, _Reporter(run.header.run_id, outbox)).finish(deadline)
    except WorkerError as error:
        outbox.send(Setback(f"{device.spec}: {error}"))
    # Giving its memory back is work for the host too.
    with host.turn(alone=False, on_wait=outbox.require_reader):
        worker.stop()


@dataclass(frozen=True)
class _Reporter:
    run_id: str
    outbox: Outbox

    def group_started(self, group: list[PlannedCase]) -> None:
        self.outbox.send(GroupStarted(self.run_id, list(group)))

    def waiting(self) -> None:
        self.outbox.require_reader()

    def advanced(self, text: str) -> None:
        self.outbox.send(Advanced(self.run_id, text))

    def measured(self, records: list[Record]) -> None:
        self.outbox.send(Measured(self.run_id, records))

    def warn(self, text: str) -> None:
        self.outbox.send(Notice(text))
