"""The peers that keep 8-bit state, for every benchmark that has them. Planning reads this file."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from hwoptim.rules import RULES
from hwsuites.optimizer import requirements

# Each has a class `<rule>8bit` in its module `optim`. bitsandbytes' Adam8bit decouples its decay.
PEERS = {"bitsandbytes": ("adamw", "lion"), "torchao": ("adamw",)}
# On CUDA, earlier releases decay the weights after their update.
_OLDEST = {"bitsandbytes": "0.51"}


def class_path(peer: str, rule: str) -> tuple[str, str]:
    return f"{peer}.optim", f"{RULES[rule].class_name}8bit"


def class_of(peer: str, rule: str) -> Callable[..., Any]:
    module, name = class_path(peer, rule)
    found: Callable[..., Any] = getattr(import_module(module), name)
    return found


def require(peer: str, device: str, dtype: str) -> None:
    if peer == "torchao":
        # Its step is written for torch.compile.
        requirements.inductor(device, dtype)
    # Where the package `kernels` is installed, importing bitsandbytes asks a model hub for a 4-bit
    # product, which no optimizer uses. So that package is hidden, and the complaint about it too.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hides = "kernels" not in sys.modules
    if hides:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        requirements.package(peer, peer, _OLDEST.get(peer))
    finally:
        if hides:
            del sys.modules["kernels"]
