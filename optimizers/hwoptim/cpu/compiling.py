"""Compile C callbacks with a disk cache that cannot go stale."""

import hashlib
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import cfunc
from numba.core.registry import cpu_target
from numba.extending import register_jitable


@cache
def _sources_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("*.py"), *package.glob("cpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def target_has(feature: str) -> bool:
    """By LLVM's name, such as "f16c" for x86's conversions to and from fp16."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def converts_fp16() -> bool:
    """Without the instructions, LLVM calls helpers that Numba does not link."""
    return platform.machine().lower() in ("aarch64", "arm64") or target_has("f16c")


# For a plain function that compiled code calls.
inlined = register_jitable(forceinline=True, error_model="numpy")


def compile_callback(function: Callable[..., Any], signature: Any, variant: str = "") -> Any:
    """Compile `function`, or load it from Numba's cache.

    Numba only notices edits to the file that defines a function, and keeps all closures of one
    function in one index, which processes that start together overwrite. It names cache files
    after the function, so a name that holds the variant and a digest of every source cures both.
    """
    function.__qualname__ = f"{function.__name__}_{variant}_{_sources_digest()}"
    # Raised when no cache directory is writable: each process then compiles for itself.
    with suppress(RuntimeError):
        return cfunc(signature, cache=True, error_model="numpy")(function)
    return cfunc(signature, error_model="numpy")(function)
