"""Compile C callbacks with a disk cache that cannot go stale, and run them on torch's own threads.

Numba's threading layers would start a second pool beside torch's, reset torch's thread count,
and abort after a fork or when two Python threads launch at once. None of them is used.
"""

import ctypes
import gc
import hashlib
import inspect
import platform
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from numba import cfunc, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from hwoptim import cpu


@cache
def _sources_digest() -> str:
    package = Path(__file__).parent.parent
    sources = sorted([*package.glob("*.py"), *package.glob("cpu/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def target_has(feature: str) -> bool:
    """Whether the CPU has it, by LLVM's name, such as "f16c" for x86's fp16 conversions."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def converts_fp16() -> bool:
    """Whether the CPU has such instructions. Without, LLVM calls helpers that Numba lacks."""
    return platform.machine().lower() in ("aarch64", "arm64") or target_has("f16c")


# For a plain function that compiled code calls.
inlined = register_jitable(forceinline=True, error_model="numpy")


def emitter(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of a function that takes LLVM's builder and then the call's arguments.

    One that is annotated `int` or `str` must be a constant, and arrives as that. The others arrive
    as LLVM's values, with integers in 64 bits and tuples as lists. `result` is the call's Numba
    type, or a function that is given the constants and the other arguments' types, by name.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        _, *names = parameters = inspect.signature(emit).parameters
        literals = [name for name in names if parameters[name].annotation in (int, str)]

        @wraps(emit)
        def typed(_typing: Any, *given: Any) -> Any:
            kinds = dict(zip(names, given, strict=True))
            constants = {name: kinds[name].literal_value for name in literals}
            returned = result if isinstance(result, types.Type) else result(**kinds | constants)

            def lower(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
                values = dict(zip(names, args, strict=True))
                for name, kind in kinds.items():
                    if isinstance(kind, types.BaseTuple):
                        values[name] = cgutils.unpack_tuple(builder, values[name], len(kind))
                    elif isinstance(kind, types.Integer):
                        values[name] = context.cast(builder, values[name], kind, types.int64)
                made = emit(builder, **values | constants)
                return context.make_tuple(builder, returned, made) if type(made) is list else made

            return returned(*given), lower

        return intrinsic(prefer_literal=bool(literals))(typed)

    return decorate


def compile_callback(function: Callable[..., Any], signature: Any, variant: str = "") -> Any:
    """Compile `function`, or load it from Numba's cache.

    Numba only notices edits to the file that defines a function, and keeps all closures of one
    function in one index, which processes that start together overwrite. It names cache files
    after the function, so a name that holds the variant and a digest of every source cures both.
    """
    function.__qualname__ = f"{function.__name__}_{variant}_{_sources_digest()}"
    was_collecting = gc.isenabled()
    # Numba makes so many objects that Python would search the whole heap for cycles, twice or more.
    gc.disable()
    try:
        # Raised when no cache directory is writable: each process then compiles for itself.
        with suppress(RuntimeError):
            return cfunc(signature, cache=True, error_model="numpy")(function)
        return cfunc(signature, error_model="numpy")(function)
    finally:
        if was_collecting:
            gc.enable()


@cache
def compile_job(function: Callable[[Any], None], variant: str = "") -> Any:
    """Compile a function of a job: int64 fields, led by a cursor from which threads claim work."""
    return compile_callback(function, types.void(types.CPointer(types.int64)), variant)


_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _gomp_parallel() -> Any:
    """The entry point of the OpenMP runtime that torch is linked against, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        entry.restype = None
    return entry


@cache
def _python_pool(helpers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(helpers, thread_name_prefix="hwoptim")


def threading_layer() -> str:
    if cpu.is_forked_child:
        return "serial"
    return "torch-openmp" if _gomp_parallel() else "python-threads"


def openmp_entry() -> int:
    """The address by which compiled code starts torch's threads, or 0 where it cannot."""
    if threading_layer() != "torch-openmp":
        return 0
    return ctypes.c_void_p.from_buffer(_gomp_parallel()).value or 0


def run_on_threads(callback: int, argument: int, *, parallel: bool = True) -> None:
    """Call `callback(argument)` once on each of torch's threads, without the GIL."""
    threads = torch.get_num_threads() if parallel else 1
    layer = threading_layer()
    if threads == 1 or layer == "serial":
        _Callback(callback)(argument)
    elif layer == "torch-openmp":
        _gomp_parallel()(callback, argument, threads, 0)
    else:
        call = _Callback(callback)
        helpers = [_python_pool(threads - 1).submit(call, argument) for _ in range(threads - 1)]
        try:
            call(argument)
        finally:
            for helper in helpers:
                helper.result()


def run_job(compiled: Any, *fields: int, parallel: bool = True) -> None:
    """Run the result of `compile_job` on a new cursor and these fields."""
    job = array("q", [0, *fields])
    run_on_threads(compiled.address, job.buffer_info()[0], parallel=parallel)
