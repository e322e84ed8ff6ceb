"""The devices and software that a worker sees."""

import platform
from contextlib import suppress
from importlib import metadata

import torch

from hwbench.accelerators import available_devices
from hwbench.running.tasks import Machine
from hwbench.version import __version__


def describe_machine() -> Machine:
    packages = {
        "hwbench": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in ("numba", "llvmlite", "numpy", "triton"):
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return Machine(available_devices(), packages)
