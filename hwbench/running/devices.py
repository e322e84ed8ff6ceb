"""From `--device` to devices."""

import re

from hwbench.device_kinds import GPU_TYPES, HOST
from hwbench.errors import InputError, choose
from hwbench.store.schema import Device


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
