"""What the driver and its worker say to each other."""

import ctypes
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from hwbench.planning.protocol import REGISTRY
from hwbench.store.privacy import scrub
from hwbench.store.schema import CaseKey, Device, PlannedCase, Record, Settings, Status

# In place of a case's index: the engine's own work, and the ceiling's probes or the control.
ENGINE, CEILING = -1, -2


@dataclass(frozen=True)
class GroupTask:
    device: Device
    cases: list[PlannedCase]
    settings: Settings
    with_noise: bool
    with_ceiling: bool
    models: dict[str, list[list[int]]] = field(default_factory=dict)
    # From the passes so far. Their samples are pooled with the new ones.
    earlier: dict[CaseKey, Record] = field(default_factory=dict)
    workloads: dict[str, dict[str, float]] = field(default_factory=dict)
    # The records that its benchmark builds on.
    stored: list[Record] = field(default_factory=list)


@dataclass(frozen=True)
class Interim:
    """What a worker sends while its task goes on: how far it is, or a case to keep."""

    news: str | Record


@dataclass(frozen=True)
class Failure:
    """Ends a task. Shared buffers may be spoilt, so the rest of the group starts again."""

    culprit: int
    status: Status
    reason: str


@dataclass(frozen=True)
class Machine:
    devices: list[Device]
    packages: dict[str, str] = field(default_factory=dict)


class Activity(ctypes.Structure):
    """Whose code the worker is in, and since when.

    It lives in shared memory, because a message would wake the driver during a measurement.
    """

    _fields_ = (("culprit", ctypes.c_int64), ("since", ctypes.c_double))

    def enter(self, culprit: int) -> None:
        self.since = time.monotonic()
        self.culprit = culprit


def built_on(case: PlannedCase, records: Iterable[Record]) -> list[Record]:
    """Of a run's records so far, those that the case's set-up is given."""
    wanted = REGISTRY[case.benchmark].builds_on
    return [
        record
        for record in records
        if record.built_in in wanted
        and (record.benchmark != case.benchmark or record.group == case.group)
    ]


def bare_record(case: PlannedCase, status: Status, reason: str | None = None) -> Record:
    return Record(
        benchmark=case.benchmark,
        method_version=case.method_version,
        axes=case.axes,
        group=case.group,
        peer=case.axes.get("impl") in REGISTRY[case.benchmark].peers,
        built_in=REGISTRY[case.benchmark].built_in,
        status=status,
        reason=reason and scrub(reason),
    )
