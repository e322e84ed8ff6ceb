"""What a host is asked to measure, and which of its devices `--device` gives each run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hwbench.device_kinds import GPU_TYPES, HOST, kind_of
from hwbench.errors import InputError, choose
from hwbench.running.headers import Launch, new_header, require_same_machine
from hwbench.running.tasks import Machine
from hwbench.store.schema import Device, Plan, Run

# Raises an InputError if a host cannot run the plan. It is given a way to call into a worker.
Requirement = Callable[[Plan, Callable[[Callable[[], Any]], Any]], None]


def parse_device(text: str) -> str:
    """Check the spelling, which needs no torch."""
    name = text.strip().casefold()
    torch_type, _, digits = name.partition(":")
    if torch_type in GPU_TYPES and re.fullmatch(r"[0-9]{1,4}", digits):
        return f"{torch_type}:{int(digits)}"
    if name.startswith("gpu"):
        raise InputError(f"unknown device {text!r}: did you mean {GPU_TYPES[0] + name[3:]!r}?")
    ending = re.search(r"[0-9]{1,4}$", name)
    index = int(ending[0]) if ending else 0
    gpus = [spec for own in GPU_TYPES for spec in (own, f"{own}:{index}")]
    return choose(text, [HOST, *gpus, "all"], "device")


def pick_devices(spec: str | None, available: list[Device]) -> list[Device]:
    """By default the first GPU, and with `all` every GPU; either means the CPU if there is none."""
    cpu, *gpus = available
    if spec in (None, "all"):
        return (gpus if spec else gpus[:1]) or [cpu]
    by_spec = {device.spec: device for device in available}
    if device := by_spec.get(f"{spec}:0" if spec in GPU_TYPES else str(spec)):
        return [device]
    hint = "" if gpus else " A GPU needs its driver, and a CUDA or ROCm build of torch."
    raise InputError(f"there is no device {spec} here. Use --device {' or '.join(by_spec)}.{hint}")


def why_unusable(device: Device, error: str) -> str:
    """`error` is what its first kernel raised."""
    # CUDA's errors go on with advice on debugging.
    cause = error.splitlines()[0].rstrip(". ")
    if re.search("no kernel image|invalid device function|not compatible", error):
        details = device.details
        architecture = details.get("architecture") or details.get("compute_capability")
        fix = f"Install a build of torch that has kernels for it ({architecture})"
    elif "busy or unavailable" in error:
        fix = "In exclusive mode a card takes one process: see which holds it (nvidia-smi)"
    else:
        fix = "See what else holds it (nvidia-smi, amd-smi)"
    return (
        f"{device.spec} ({device.device_class}) cannot run a kernel: {cause}. {fix}, or choose "
        "another --device"
    )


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
