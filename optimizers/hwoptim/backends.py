"""Choose the kernels for a device."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from hwoptim import fallback
from hwoptim.rule import Kernel, Variant

KERNEL_MODULES = {"cpu": "hwoptim.cpu.kernel"}
if find_spec("triton"):
    KERNEL_MODULES["cuda"] = "hwoptim.cuda.kernel"


def fused_kernel(
    device: torch.device, variant: Variant, sizes: Sequence[int], positions: Sequence[int]
) -> Kernel | None:
    """A kernel for tensors of these sizes, or None where only plain torch can run."""
    module = kernels_for(device, KERNEL_MODULES)
    if module is None or not module.can_run(device, variant):
        return None
    kernel: Kernel = module.FusedKernel(device, variant, sizes, positions)
    return kernel


def kernels_for(device: torch.device, modules: Mapping[str, str]) -> ModuleType | None:
    if device.type in modules:
        return import_module(modules[device.type])
    if device.type == "cuda":
        fallback.warn(device, "it is not installed")
    return None
