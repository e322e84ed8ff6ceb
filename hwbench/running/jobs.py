"""What a host is asked to measure, and which of its devices takes which run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hwbench.device_kinds import GPU_TYPES, kind_of
from hwbench.running.devices import pick_devices
from hwbench.running.headers import Launch, new_header, require_same_machine
from hwbench.running.tasks import Machine
from hwbench.store.schema import Device, Plan, Run

# Raises an InputError if a host cannot run the plan. It is given a way to call into a worker.
Requirement = Callable[[Plan, Callable[[Callable[[], Any]], Any]], None]


@dataclass(frozen=True)
class Job:
    # New runs, or else the runs to finish. Those share one plan.
    work: Launch | list[Run]
    spec: str | None
    modules: list[str]
    seconds: float
    dry_run: bool = False
    requirements: tuple[Requirement, ...] = ()
    # For a node that the cluster says has GPUs, where the CPU must not stand in for them.
    needs_gpu: bool = False

    @property
    def plan(self) -> Plan:
        return self.work.plan if isinstance(self.work, Launch) else self.work[0].header.plan


def assign(job: Job, machine: Machine) -> list[tuple[Run, Device]]:
    if isinstance(job.work, Launch):
        if job.needs_gpu and all(kind_of(device).is_host for device in machine.devices):
            # This raises the error that says how to get a GPU.
            pick_devices(GPU_TYPES[0], machine.devices)
        devices = pick_devices(job.spec, machine.devices)
        return [(Run(new_header(job.work, d, machine.packages)), d) for d in devices]

    offered = machine.devices
    if job.spec not in (None, "all"):
        offered = pick_devices(job.spec, offered)
    free, assigned = {device.identity: device for device in offered}, []
    for run in job.work:
        device = free.pop(run.header.device.identity, None)
        # With `all`, a run whose device is not here is some other host's.
        if device is None and job.spec != "all":
            device = pick_devices(job.spec or run.header.device.spec, machine.devices)[0]
        if device is not None:
            require_same_machine(run.header, device, machine.packages)
            assigned.append((run, device))
    return assigned
