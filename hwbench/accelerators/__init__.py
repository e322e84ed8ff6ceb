"""One class for each kind of device. They import torch, so only workers import this package."""

import torch

from hwbench.accelerators.base import Accelerator
from hwbench.accelerators.cpu import Cpu
from hwbench.accelerators.cuda import Nvidia, Rocm
from hwbench.hardware.host import usable_threads
from hwbench.store.schema import Device

CLASSES: tuple[type[Accelerator], ...] = (Cpu, Nvidia, Rocm)


def accelerator_of(device: str | torch.device) -> Accelerator:
    """For a case's device, such as "cuda:0", or a tensor's. This does not initialise the device."""
    spec = str(device)
    for own in CLASSES:
        if own.kind.torch_type == spec.partition(":")[0] and own.fits_this_torch():
            return own(spec)
    raise ValueError(f"hwbench knows no device like {spec!r}")


def available_devices() -> list[Device]:
    """The CPU, then each GPU. None of them is initialised beyond reading its properties."""
    threads = usable_threads(torch.get_num_threads())
    usable = [own for own in CLASSES if own.fits_this_torch()]
    return [own(spec).describe(threads) for own in usable for spec in own.specs()]
