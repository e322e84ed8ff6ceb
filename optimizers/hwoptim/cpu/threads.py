"""Run a C callback on torch's own threads.

Numba's threading layers would start a second pool beside torch's, reset torch's thread count,
and abort after a fork or when two Python threads launch at once. None of them is used.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from hwoptim.forks import in_a_forked_child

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
    # A forked child inherits a pool whose threads are gone, and would wait for them for ever.
    if in_a_forked_child():
        return "serial"
    return "torch-openmp" if _gomp_parallel() else "python-threads"


def openmp_entry() -> int:
    """For compiled code that starts torch's threads itself. It is 0 where that cannot be done."""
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
