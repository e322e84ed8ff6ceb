"""Give each node one task, and read all their events as they come."""

import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from hwbench.device_kinds import GPU_TYPES, HOST, kind_of
from hwbench.running.cluster.connection import connected
from hwbench.running.cluster.nodes import Node, cause_of, checked_hosts, names_of, usable_nodes
from hwbench.running.cluster.task import Piece, events_in, own_variables, work_on_node
from hwbench.running.events import Begun, Event, Notice, Outbox, Quiet, Setback, merged
from hwbench.running.headers import Launch
from hwbench.running.jobs import Job

_POLL_S = 0.5
_PATIENCE_S = 15
# A node keeps to its budget by itself, unless it had to wait for its resources.
_GRACE_S = 30


def work_on_cluster(job: Job, address: str) -> Generator[Event, None, None]:
    deadline = time.monotonic() + job.seconds
    spec = job.spec
    if not (spec or isinstance(job.work, Launch)):
        kinds = [kind_of(run.header.device) for run in job.work]
        spec = "all" if any(kind.is_host for kind in kinds) else kinds[0].torch_type
    with connected(address):
        hosts = yield from checked_hosts(usable_nodes(spec), job, spec)
        for nodes in hosts:
            if len(nodes) > 1:
                yield Notice(f"{names_of(nodes)} are one computer, so they take turns")
        fleet = _Fleet(job, deadline)
        # A thread for each, because Ray drops what has not been read when a task is lost.
        yield from merged([partial(fleet.work_in_turn, nodes) for nodes in hosts])


class _Fleet:
    def __init__(self, job: Job, deadline: float) -> None:
        self._job, self._deadline = job, deadline
        self._begun: set[str] = set()

    def work_in_turn(self, nodes: list[Node], outbox: Outbox) -> None:
        for done, node in enumerate(nodes):
            if self._all_resumed():
                return
            job = self._job_for(node, (self._deadline - time.monotonic()) / (len(nodes) - done))
            stream = node.call(work_on_node, job, node.cpus, node.gpus, own_variables(), whole=True)
            ended = False
            try:
                ended = self._follow(node, stream, outbox)
            except RayError as error:
                what = "failed" if isinstance(error, RayTaskError) else "was lost"
                outbox.send(Setback(f"node {node.name} {what}: {cause_of(error)}"))
                ended = True
            finally:
                if not ended:
                    ray.cancel(stream, force=True)

    def _job_for(self, node: Node, seconds: float) -> Job:
        job = replace(self._job, seconds=seconds)
        if not isinstance(job.work, Launch):
            left = [run for run in job.work if run.header.run_id not in self._begun]
            return replace(job, work=left, spec="all")
        spec = "all" if job.spec in (None, *GPU_TYPES) else job.spec
        return replace(job, spec=spec, needs_gpu=node.gpus > 0 and spec != HOST)

    def _all_resumed(self) -> bool:
        work = self._job.work
        return not isinstance(work, Launch) and len(self._begun) == len(work)

    def _follow(self, node: Node, stream: Any, outbox: Outbox) -> bool:
        """Return whether the task came to its own end."""
        explain_at, started = time.monotonic() + _PATIENCE_S, False
        for event in events_in(_pieces_from(stream)):
            outbox.require_reader()
            started = started or event is not None
            if isinstance(event, Begun):
                self._begun.add(event.header.run_id)
                outbox.send(replace(event, node=node.name))
            elif isinstance(event, Notice | Setback):
                outbox.send(replace(event, text=f"node {node.name}: {event.text}"))
            elif not isinstance(event, Quiet | None):
                outbox.send(event)

            if time.monotonic() > self._deadline + _GRACE_S:
                outbox.send(Setback(f"node {node.name} was not free in time for the budget"))
                return False
            if not started and self._all_resumed():
                return False
            if not started and time.monotonic() > explain_at:
                explain_at = float("inf")
                outbox.send(Notice(f"node {node.name} waits for other work to leave it"))
        return True


def _pieces_from(stream: Any) -> Iterator[Piece | None]:
    while True:
        if not ray.wait([stream], timeout=_POLL_S)[0]:
            yield None
        elif (reference := next(stream, None)) is None:
            return
        else:
            yield ray.get(reference)
