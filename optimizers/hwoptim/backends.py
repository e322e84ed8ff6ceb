"""Choose the kernels for a device."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from hwoptim import fallback
from hwoptim.kernels import Kernel, Variant

# For each type of device, the package that has its kernels.
PACKAGES = {"cpu": "hwoptim.cpu"}
if find_spec("triton"):
    PACKAGES["cuda"] = "hwoptim.cuda"


def fused_kernel(
    device: torch.device, variant: Variant, sizes: Sequence[int], positions: Sequence[int]
) -> Kernel | None:
    """A kernel for tensors of these sizes, or None where only plain torch can run."""
    module = kernels_for(device, "kernel")
    if module is None or not module.can_run(device, variant):
        return None
    kernel: Kernel = module.FusedKernel(device, variant, sizes, positions)
    return kernel


def kernels_for(device: torch.device, module: str) -> ModuleType | None:
    if device.type in PACKAGES:
        return import_module(f"{PACKAGES[device.type]}.{module}")
    if device.type == "cuda":
        fallback.warn(device, "it is not installed")
    return None
