"""Try a Triton kernel once, and say in one line why it cannot run, if it cannot."""

import io
import re
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout

import torch

# The GPU tests turn every warning that begins like this into an error.
WARNING = "Triton cannot run"
_KEPT_AT_EACH_END = 150


def warn(device: torch.device, cause: str) -> None:
    warnings.warn(
        f"{WARNING} a kernel on {device}, so a step uses slower plain torch, and a probe is left "
        f"out: {cause}",
        stacklevel=3,
    )


def launches(device: torch.device, launch: Callable[[], object]) -> bool:
    """Triton needs a card that it supports, and a C compiler on the host."""
    try:
        # When its assembler fails, Triton prints the kernel's thousands of lines.
        with redirect_stdout(io.StringIO()):
            launch()
    except Exception as error:
        # A lack of memory passes, and must not cost the kernel for good.
        if isinstance(error, torch.OutOfMemoryError) or re.search(
            "out.of.memory|ALLOC_FAILED", str(error), re.IGNORECASE
        ):
            raise
        # CUDA's errors begin with their point, and a compiler's end with it.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        if len(cause) > 2 * _KEPT_AT_EACH_END:
            cause = f"{cause[:_KEPT_AT_EACH_END]} ... {cause[-_KEPT_AT_EACH_END:]}"
        warn(device, cause)
        return False
    return True
