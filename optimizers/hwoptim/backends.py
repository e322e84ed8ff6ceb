"""Choose the kernels for a device."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

import torch

# Imported now, not with the kernels, so that it sees a fork that precedes the first step.
import hwoptim.cpu.threads  # noqa: F401
from hwoptim.rule import Kernel, Variant

KERNEL_MODULES = {"cpu": "hwoptim.cpu.kernel"}
if find_spec("triton"):
    KERNEL_MODULES["cuda"] = "hwoptim.cuda.kernel"


def fused_kernel(device: torch.device, variant: Variant, sizes: Sequence[int]) -> Kernel | None:
    """A kernel for tensors of these sizes, or None where only plain torch can run."""
    if device.type not in KERNEL_MODULES:
        return None
    module = import_module(KERNEL_MODULES[device.type])
    return module.FusedKernel(device, variant, sizes) if module.can_run(device, variant) else None


def triton_runs_on(device: torch.device) -> bool:
    return fused_kernel(device, Variant("adamw", ("float32",) * 4, unscale=False), [0]) is not None
