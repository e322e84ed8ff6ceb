"""From `--device` to devices."""

import re

from hwbench.errors import InputError, choose
from hwbench.store.schema import Device


def parse_device(text: str) -> str:
    """Check the spelling, which needs no torch."""
    name = text.strip().casefold()
    if re.fullmatch(r"cuda:[0-9]{1,4}", name):
        return f"cuda:{int(name[5:])}"
    if name.startswith("gpu"):
        raise InputError(f"unknown device {text!r}: did you mean {'cuda' + name[3:]!r}?")
    index = re.search(r"[0-9]{1,4}$", name)
    return choose(text, ["cpu", "cuda", f"cuda:{int(index[0]) if index else 0}", "all"], "device")


def pick_devices(spec: str | None, available: list[Device]) -> list[Device]:
    """By default the first GPU, and with `all` every GPU; either means the CPU if there is none."""
    cpu, *gpus = available
    if spec in (None, "all"):
        return (gpus if spec else gpus[:1]) or [cpu]
    by_spec = {device.spec: device for device in available}
    if device := by_spec.get("cuda:0" if spec == "cuda" else str(spec)):
        return [device]
    hint = "" if gpus else " A GPU needs its driver, and a CUDA or ROCm build of torch."
    raise InputError(f"there is no device {spec} here. Use --device {' or '.join(by_spec)}.{hint}")


def why_unusable(device: Device, error: str) -> str:
    """`error` is what its first kernel raised."""
    # CUDA's errors go on with advice on debugging.
    cause = error.splitlines()[0].rstrip(". ")
    if re.search("no kernel image|invalid device function|not compatible", error):
        kind = device.details.get("architecture") or device.details.get("compute_capability")
        fix = f"Install a build of torch that has kernels for it ({kind})"
    else:
        fix = "See what else holds it (nvidia-smi, amd-smi)"
    return (
        f"{device.spec} ({device.device_class}) cannot run a kernel: {cause}. {fix}, or choose "
        "another --device"
    )
