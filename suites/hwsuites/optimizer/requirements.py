"""What the peers need of a machine. A lack raises UnavailableError, which says how to mend it."""

import os
import re
import shutil
from importlib import import_module
from importlib.util import find_spec

from hwbench.errors import UnavailableError
from hwbench.planning.protocol import Case


def package(module: str, distribution: str, oldest: str | None = None) -> None:
    """Require a package. Its releases before `oldest` are known to step wrongly."""
    try:
        imported = import_module(module)
    except ImportError as error:
        cause = "is not installed" if error.name == module else f"cannot be imported ({error})"
        raise UnavailableError(f"{distribution} {cause}: pip install {distribution}") from error
    if oldest and _release(imported.__version__) < _release(oldest):
        raise UnavailableError(
            f"{distribution} {imported.__version__} has a fault in its step that {oldest} mends: "
            f"pip install '{distribution}>={oldest}'"
        )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def deepspeed(case: Case) -> None:
    from hwbench.accelerators import accelerator_of

    if not accelerator_of(case.device).is_host:
        raise NotImplementedError("DeepSpeed's CPUAdam and CPULion only step tensors on the CPU")
    # Read on import. Beside a GPU, DeepSpeed would otherwise need the CUDA toolkit for CPU code.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    package("deepspeed", "deepspeed")


def extension_tools(who: str) -> None:
    """What torch builds a C++ extension with."""
    _compiler(who, "CXX", "c++")
    if not shutil.which("ninja"):
        raise UnavailableError(f"{who} needs ninja on the PATH: pip install ninja")


def inductor(spec: str, dtype: str) -> None:
    from hwbench.accelerators import accelerator_of

    device = accelerator_of(spec)
    if device.is_host:
        _compiler("torch.compile", "CXX", "g++", "clang++")
    elif not device.has_triton:
        raise NotImplementedError("torch.compile needs compute capability 7.0")
    elif dtype == "bf16" and not device.has_bf16:
        raise NotImplementedError("torch.compile needs compute capability 8.0 for bf16")
    elif find_spec("triton") is None:
        raise UnavailableError("torch.compile needs Triton on a GPU: pip install triton")
    else:
        _compiler("torch.compile", "CC", "gcc", "clang")


def _compiler(who: str, variable: str, *usual: str) -> None:
    names = os.environ.get(variable, "").split()[:1] or usual
    if not any(map(shutil.which, names)):
        raise UnavailableError(
            f"{who} needs a compiler, and {names[0]} was not found: install g++, or set {variable}"
        )
