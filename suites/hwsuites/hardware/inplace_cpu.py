"""The in-place probe on a CPU. It borrows hwoptim's threads, and none of its kernel code."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import float32, int64, types
from torch import Tensor

from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.memory import fetch_and_add, pointer_to, prefetch
from hwoptim.cpu.threads import run_on_threads

_CHUNK = 1 << 16
# The fastest measured on a Zen 3: 1024 bytes ahead, in spans of 64, is 15% slower.
_SPAN = 32
_AHEAD_BYTES = 256
_CURSOR, _COUNT, _PREFETCH, _STREAMS = range(4)


def _subtract_in_place(job: Any) -> None:
    addresses = job[_STREAMS], job[_STREAMS + 1], job[_STREAMS + 2], job[_STREAMS + 3]
    source, a = pointer_to(float32, addresses[0]), pointer_to(float32, addresses[1])
    b, c = pointer_to(float32, addresses[2]), pointer_to(float32, addresses[3])
    count, prefetching = job[_COUNT], job[_PREFETCH]
    while True:
        first = fetch_and_add(job, _CHUNK)
        if first >= count:
            return
        for start in range(first, min(first + _CHUNK, count), _SPAN):
            if prefetching:
                for offset in range(_AHEAD_BYTES, _AHEAD_BYTES + 4 * _SPAN, 64):
                    for address in addresses:
                        prefetch(address + 4 * start + offset)
            for i in range(start, start + _SPAN):
                value = source[i]
                a[i], b[i], c[i] = value - a[i], value - b[i], value - c[i]


@cache
def _compiled() -> Any:
    return compile_callback(_subtract_in_place, types.void(types.CPointer(int64)))


def bind(streams: Sequence[Tensor], prefetching: bool) -> Callable[[], None]:
    """The streams' length must be a multiple of `_SPAN`."""
    callback = _compiled().address

    def run() -> None:
        job = np.array([0, len(streams[0]), prefetching, *map(Tensor.data_ptr, streams)], np.int64)
        run_on_threads(callback, job.ctypes.data)

    return run
