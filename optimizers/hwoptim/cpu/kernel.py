"""Launch a CPU rule over a table of tensors, chunk by chunk.

The tensors that have a gradient are laid end to end, each padded to a whole number of granules:
vectors, or the blocks of 8-bit state. Threads claim chunks of that line from one counter, so one
huge tensor and a thousand small ones balance equally well. A rule only ever sees whole granules: a
tensor's tail is copied to the stack, updated there by the same instructions, and copied back.
"""

import ctypes
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import float32, float64, int64, types

from hwoptim.codes import BLOCK, BLOCK_SHIFT
from hwoptim.cpu import elements
from hwoptim.cpu.callbacks import (
    compile_callback,
    compile_job,
    converts_fp16,
    inlined,
    run_on_threads,
    threading_layer,
)
from hwoptim.cpu.elements import FIRST, LOOP_SIGNATURE, MAX_STREAMS, POSITION, SUM_AT
from hwoptim.cpu.lanes import WIDTH
from hwoptim.cpu.memory import (
    address_of,
    call_address,
    clear_bytes,
    copy_bytes,
    fetch_and_add,
    pointer_to,
    zeroed_stack,
)
from hwoptim.kernels import FOUND_INF, GRAD, GRAD_SCALE, AddressTable, Scalar, Variant

SHORTEST_CHUNK, _WORTH_A_THREAD = 1 << 16, 1 << 15
# Every chunk starts its streams cold. On a Zen 3, four times the length gains 2% on a large model.
_LONGEST_CHUNK, _ENOUGH_CHUNKS = 1 << 18, 400


# A job is an array of these int64 fields. From LOOP on they are addresses.
FIELDS = 16
CURSOR, CHUNK, TENSORS, STREAMS, WRITES_GRAD, GRANULE, LOOP, SETTINGS, TABLE, WALK = range(10)
# A stream has one value for every 2 ** shift elements.
SIZES, ENDS, ITEMSIZES, SHIFTS, POSITIONS, SUMS = range(10, FIELDS)

_TAIL_BYTES = BLOCK * 8
_SPAN_BYTES = (SUM_AT + 1) * 8
_TAILS_BYTES = MAX_STREAMS * _TAIL_BYTES

_Begin = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)


@inlined
def _chunk_length(total: int, threads: int, granule: int) -> int:
    """Choose it. With 0 for `threads` it ignores their number, so that sums over chunks do too."""
    if total <= threads * _LONGEST_CHUNK:
        # One chunk each tends to leave a thread the same elements at every step, in its own cache.
        return max(-(-total // (max(threads, 1) * granule)) * granule, _WORTH_A_THREAD)
    multiples = max(1, total // (_ENOUGH_CHUNKS * SHORTEST_CHUNK))
    return min(multiples * SHORTEST_CHUNK, _LONGEST_CHUNK)


@inlined
def _bytes_of(first: int, count: int, shift: int, itemsize: int) -> tuple[int, int]:
    """Where a stream's values for some elements begin, and their size."""
    return (first >> shift) * itemsize, (((count - 1) >> shift) + 1) * itemsize


def _walk(job: Any) -> None:
    chunk, tensors, streams = job[CHUNK], job[TENSORS], job[STREAMS]
    table, ends = pointer_to(int64, job[TABLE]), pointer_to(int64, job[ENDS])
    sizes, itemsizes = pointer_to(int64, job[SIZES]), pointer_to(int64, job[ITEMSIZES])
    granule, shifts = job[GRANULE], pointer_to(int64, job[SHIFTS])
    settings = pointer_to(float64, job[SETTINGS])
    span = pointer_to(int64, zeroed_stack(_SPAN_BYTES))
    tails = zeroed_stack(_TAILS_BYTES)

    tensor = 0
    while True:
        position = fetch_and_add(job, chunk)
        if position >= ends[tensors - 1]:
            return
        chunk_end = min(position + chunk, ends[tensors - 1])
        span[SUM_AT] = job[SUMS] + 8 * (position // chunk)
        while position < chunk_end:
            while ends[tensor] <= position:
                tensor += 1
            origin = ends[tensor - 1] if tensor else 0
            first = position - origin
            position = min(chunk_end, ends[tensor])
            count = min(position - origin, sizes[tensor]) - first
            tail = count & (granule - 1)
            step = float64(pointer_to(float32, table[streams * tensors + tensor])[0]) + 1
            span[FIRST], span[POSITION] = first, pointer_to(int64, job[POSITIONS])[tensor]

            if count > tail:
                for stream in range(streams):
                    offset = (first >> shifts[stream]) * itemsizes[stream]
                    span[stream] = table[stream * tensors + tensor] + offset
                call_address(job[LOOP], (span, count - tail, step, settings))
            if tail:
                first += count - tail
                span[FIRST] = first
                # What another tail left behind would count towards the gradient's norm, and
                # towards the scale of a block.
                if granule == WIDTH:
                    clear_bytes(tails + GRAD * _TAIL_BYTES, WIDTH * 8)
                else:
                    clear_bytes(tails, _TAILS_BYTES)
                for stream in range(streams):
                    span[stream] = tails + stream * _TAIL_BYTES
                    offset, size = _bytes_of(first, tail, shifts[stream], itemsizes[stream])
                    copy_bytes(span[stream], table[stream * tensors + tensor] + offset, size)
                call_address(job[LOOP], (span, granule, step, settings))
                for stream in range(streams):
                    if stream != GRAD or job[WRITES_GRAD]:
                        offset, size = _bytes_of(first, tail, shifts[stream], itemsizes[stream])
                        copy_bytes(table[stream * tensors + tensor] + offset, span[stream], size)


@inlined
def _step_addresses(job: Any) -> Any:
    return pointer_to(int64, job[TABLE] + 8 * job[STREAMS] * job[TENSORS])


def _advance_steps(job: Any) -> None:
    steps = _step_addresses(job)
    for tensor in range(job[TENSORS]):
        if steps[tensor]:
            pointer_to(float32, steps[tensor])[0] += np.float32(1)


def _begin(job: Any, loop: int, threads: int, then: int) -> int:
    """Lay the tensors out. If they make one chunk, walk it and call `then`; or else return 1."""
    sizes, ends = pointer_to(int64, job[SIZES]), pointer_to(int64, job[ENDS])
    steps, end = _step_addresses(job), 0
    for tensor in range(job[TENSORS]):
        if steps[tensor]:
            end += (sizes[tensor] + job[GRANULE] - 1) & -job[GRANULE]
        ends[tensor] = end
    job[CURSOR], job[CHUNK], job[LOOP] = 0, _chunk_length(end, threads, job[GRANULE]), loop
    if end > job[CHUNK]:
        return 1
    call_address(job[WALK], (job,))
    if then:
        call_address(then, (job,))
    return 0


@cache
def compiled_walker() -> tuple[Any, Any, Any]:
    """The callback to run first, the one for every thread, and the one to run alone after it."""
    begin = compile_callback(_begin, int64(types.CPointer(int64), int64, int64, int64))
    return begin, compile_job(_walk), compile_job(_advance_steps)


@cache
def compiled_rule(variant: Variant) -> Any:
    name = "_".join([variant.rule, *variant.dtypes, variant.weight_update, str(variant.unscale)])
    return compile_callback(elements.update_loop(variant), LOOP_SIGNATURE, name)


@cache
def _compiled_squares(dtype: str) -> Any:
    return compile_callback(elements.squares_loop(dtype), LOOP_SIGNATURE, f"squares_{dtype}")


def can_run(_device: torch.device, variant: Variant) -> bool:
    return "float16" not in variant.dtypes or converts_fp16()


class FusedKernel:
    def __init__(
        self,
        _device: torch.device,
        variant: Variant,
        sizes: Sequence[int],
        positions: Sequence[int],
    ) -> None:
        self.description = f"numba ({threading_layer()})"
        begin, self._walk, self._advance = (part.address for part in compiled_walker())
        self._begin = _Begin(begin)
        self._update, self._grad_dtype = compiled_rule(variant).address, variant.dtypes[GRAD]
        count = variant.setting_count
        self._settings, self._pack = array("d", [0] * count), struct.Struct(f"{count}d").pack_into
        self._table: AddressTable | None = None
        granule, rows = BLOCK if variant.coded else WIDTH, np.arange(len(variant.dtypes))
        self._arrays: dict[int, Any] = {
            SETTINGS: self._settings,
            SIZES: np.array(sizes, np.int64),
            ENDS: np.zeros(len(sizes), np.int64),
            ITEMSIZES: np.array(variant.itemsizes, np.int64),
            SHIFTS: np.where(rows < variant.first_scales, 0, BLOCK_SHIFT).astype(np.int64),
            POSITIONS: np.array(positions, np.int64),
            SUMS: np.zeros((sum(sizes) + granule * len(sizes)) // SHORTEST_CHUNK + 1),
        }

        self._job = job = array("q", [0] * FIELDS)
        self._job_at = address_of(job)
        job[WALK] = self._walk
        job[TENSORS] = len(sizes)
        job[STREAMS] = len(variant.dtypes)
        job[WRITES_GRAD] = variant.unscale
        job[GRANULE] = granule
        for field, values in self._arrays.items():
            job[field] = address_of(values)

    def can_be_captured(self) -> bool:
        return False

    def grad_squares(self, addresses: AddressTable, grad_scale: Scalar) -> float:
        sums = self._arrays[SUMS]
        sums.fill(0)
        self._settings[GRAD_SCALE] = float(grad_scale)
        self._run(_compiled_squares(self._grad_dtype).address, addresses, 0, then=0)
        # In order, so that the chunks which idle tensors leave unused change no bit.
        return float(sums.cumsum()[-1])

    def launch(self, addresses: AddressTable, settings: Sequence[Scalar]) -> None:
        self._pack(self._settings, 0, *settings)
        if not self._settings[FOUND_INF]:
            self._run(self._update, addresses, torch.get_num_threads(), then=self._advance)

    def _run(self, loop: int, addresses: AddressTable, threads: int, then: int) -> None:
        if addresses is not self._table:
            self._table = np.ascontiguousarray(addresses)
            self._job[TABLE] = address_of(self._table)
        if self._begin(self._job_at, loop, threads, then):
            run_on_threads(self._walk, self._job_at)
            if then:
                run_on_threads(then, self._job_at, parallel=False)
