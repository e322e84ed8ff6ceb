"""The chunk loop that every CPU rule shares.

The tensors of a launch are laid end to end, each padded to a whole number of vectors. Threads
claim chunks of that line from one counter, so one huge tensor and a thousand small ones balance
equally well. A rule only ever sees whole vectors: a tensor's tail is copied to the stack, updated
there by the same instructions, and copied back.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import carray, float32, float64, int64, types

from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.lanes import WIDTH
from hwoptim.cpu.memory import (
    call_address,
    copy_bytes,
    fetch_and_add,
    pointer_to,
    zeroed_stack,
)
from hwoptim.rule import GRAD

CHUNK = 1 << 16

# A rule is `update(stream addresses, element count, step number, settings)`.
RULE_SIGNATURE = types.void(types.CPointer(int64), int64, float64, types.CPointer(float64))

# A job is an array of these int64 fields. From RULE on they are addresses.
CURSOR, TENSORS, STREAMS, WRITES_GRAD, RULE, SETTINGS, TABLE, SIZES, ENDS, ITEMSIZES = range(10)

_MAX_STREAMS = 8
_TAIL_BYTES = WIDTH * 8
_ADDRESSES_BYTES = _MAX_STREAMS * 8
_TAILS_BYTES = _MAX_STREAMS * _TAIL_BYTES


def _walk(job: Any) -> None:
    tensors, streams = job[TENSORS], job[STREAMS]
    table = carray(pointer_to(int64, job[TABLE]), (streams + 1, tensors))
    ends = carray(pointer_to(int64, job[ENDS]), tensors)
    sizes, itemsizes = pointer_to(int64, job[SIZES]), pointer_to(int64, job[ITEMSIZES])
    settings = pointer_to(float64, job[SETTINGS])
    addresses = pointer_to(int64, zeroed_stack(_ADDRESSES_BYTES))
    tails = zeroed_stack(_TAILS_BYTES)

    tensor = 0
    while True:
        position = fetch_and_add(job, CHUNK)
        if position >= ends[-1]:
            return
        chunk_end = min(position + CHUNK, ends[-1])
        while position < chunk_end:
            while ends[tensor] <= position:
                tensor += 1
            origin = ends[tensor - 1] if tensor else 0
            first = position - origin
            position = min(chunk_end, ends[tensor])
            count = min(position - origin, sizes[tensor]) - first
            tail = count % WIDTH
            step = float64(pointer_to(float32, table[streams, tensor])[0]) + 1

            if count > tail:
                for stream in range(streams):
                    addresses[stream] = table[stream, tensor] + first * itemsizes[stream]
                call_address(job[RULE], (addresses, count - tail, step, settings))
            if tail:
                first += count - tail
                for stream in range(streams):
                    addresses[stream] = tails + stream * _TAIL_BYTES
                    home = table[stream, tensor] + first * itemsizes[stream]
                    copy_bytes(addresses[stream], home, tail * itemsizes[stream])
                call_address(job[RULE], (addresses, int64(WIDTH), step, settings))
                for stream in range(streams):
                    if stream != GRAD or job[WRITES_GRAD]:
                        home = table[stream, tensor] + first * itemsizes[stream]
                        copy_bytes(home, addresses[stream], tail * itemsizes[stream])


def _advance_steps(job: Any) -> None:
    steps = pointer_to(int64, job[TABLE] + 8 * job[STREAMS] * job[TENSORS])
    for tensor in range(job[TENSORS]):
        pointer_to(float32, steps[tensor])[0] += np.float32(1)


@cache
def compiled_walker() -> tuple[Any, Any]:
    """The callback for every thread, and the one to run alone after it."""
    signature = types.void(types.CPointer(int64))
    return compile_callback(_walk, signature), compile_callback(_advance_steps, signature)
