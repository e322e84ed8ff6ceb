"""Row-wise Adagrad on a CPU.

The entries are sorted by row, and threads claim stretches of them that end where a row does. So
one thread sees all of a row's entries, in their order. The table and the accumulators are walked
upwards, each row once, and only the gradient is read at random.

Unless duplicates are summed, it is enough to sort into buckets of rows, and to end stretches where
those do.
"""

import math
from array import array
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import float32, int64

from hwoptim.cpu import row_sort
from hwoptim.cpu.callbacks import compile_job, converts_fp16, run_on_threads, threading_layer
from hwoptim.cpu.elements import step_key
from hwoptim.cpu.memory import address_of, fetch_and_add, pointer_to, prefetch
from hwoptim.cpu.rows import add_row, add_to_row, prefetch_row, read_row, row_buffer, sum_of_squares
from hwoptim.rowwise.update import Prepared, RowUpdate, dtype_name, refuse_indices

# A row is summed on the stack, and a worker thread's stack can be small.
_WIDEST = 1 << 14
_PARALLEL_ELEMENTS = 1 << 15
_LONGEST_STRETCH = 1 << 13
_STRETCHES_PER_THREAD = 4
# With wider rows and more entries, walking the table upwards repays sorting the buckets.
_NARROW_BYTES, _FEW_ENTRIES_PER_ROW = 64, 0.25

# A job is an array of these int64 fields. Pitches are in bytes; from _KEYS on they are addresses.
_CURSOR, _COUNT, _STRETCH, _POSITION_BITS, _UNSORTED_BITS, _AHEAD = range(6)
_NOISE_KEY, _TURN, _WEIGHT_PITCH, _STATE_PITCH, _GRAD_PITCH = range(6, 11)
_KEYS, _SCALARS, _WEIGHT, _STATE, _GRAD, _COUNTER = range(11, 17)


class _Variant(NamedTuple):
    width: int
    weight_as: str
    grad_as: str
    # Empty without a counter.
    counter_as: str
    decays: bool
    sums_duplicates: bool
    is_stochastic: bool


def can_run(update: RowUpdate) -> bool:
    count, width = update.grad.shape
    has_halves = torch.float16 in (update.weight.dtype, update.grad.dtype)
    fits = width <= _WIDEST and row_sort.keys_fit(count, len(update.weight))
    return fits and (not has_halves or converts_fp16())


def prepare(update: RowUpdate) -> Prepared:
    keys = _keys_for(update)
    variant = _Variant(
        update.weight.shape[1],
        dtype_name(update.weight),
        dtype_name(update.grad),
        "" if update.counter is None else dtype_name(update.counter),
        decays=update.weight_decay != 0,
        sums_duplicates=update.sums_duplicates,
        is_stochastic=update.is_stochastic,
    )
    launch = partial(_launch, _compiled(variant).address, update, keys)
    return Prepared(f"numba ({threading_layer()})", launch)


def _threads_for(update: RowUpdate) -> int:
    return torch.get_num_threads() if update.grad.numel() >= _PARALLEL_ELEMENTS else 1


def _keys_for(update: RowUpdate) -> row_sort.Keys:
    weight, indices = update.weight, update.indices
    rows, width = weight.shape
    if indices is None:
        return row_sort.keys_of_every_row(rows)
    is_narrow = width * weight.itemsize <= _NARROW_BYTES
    buckets_do = is_narrow or indices.shape[0] <= _FEW_ENTRIES_PER_ROW * rows
    shared_by = _threads_for(update) if buckets_do and not update.sums_duplicates else 0
    keys = row_sort.sorted_keys(indices.contiguous(), rows, shared_by=shared_by)
    return keys or refuse_indices(indices, rows)


def _launch(kernel: int, update: RowUpdate, keys: row_sort.Keys) -> None:
    count, tensors = len(keys.values), (update.weight, update.state, update.grad)
    threads = _threads_for(update)
    stretch = min(-(-count // (_STRETCHES_PER_THREAD * threads)), _LONGEST_STRETCH)
    decay = update.weight_decay
    scalars = array("f", [update.lr, update.eps, decay, decay * update.counter_halflife])
    job = array(
        "q",
        [
            0,
            count,
            stretch if threads > 1 else count,
            row_sort.position_bits(count),
            keys.unsorted_bits,
            min(update.prefetch, count),
            update.noise_key or 0,
            update.turn,
            *(tensor.stride(0) * tensor.itemsize for tensor in tensors),
            address_of(keys.values),
            address_of(scalars),
            *(tensor.data_ptr() for tensor in tensors),
            0 if update.counter is None else update.counter.data_ptr(),
        ],
    )
    run_on_threads(kernel, address_of(job), parallel=threads > 1)


@cache
def _compiled(variant: _Variant) -> Any:
    """The kernel for one variant. It closes over plain values only, so Numba can cache it."""
    width, weight_as, grad_as, counter_as, decays, sums_duplicates, is_stochastic = variant
    weight_bytes, grad_bytes = (width * getattr(torch, d).itemsize for d in (weight_as, grad_as))
    counted, counter_type = bool(counter_as), getattr(numba, counter_as or "float64")
    counter_bytes = counter_type.bitwidth // 8

    def rowwise_adagrad(job: Any) -> None:
        count, stretch, bits, ahead = job[_COUNT], job[_STRETCH], job[_POSITION_BITS], job[_AHEAD]
        weight, state, grad, counter = job[_WEIGHT], job[_STATE], job[_GRAD], job[_COUNTER]
        weight_pitch, state_pitch = job[_WEIGHT_PITCH], job[_STATE_PITCH]
        grad_pitch, positions = job[_GRAD_PITCH], (1 << bits) - 1
        keys, scalars = pointer_to(int64, job[_KEYS]), pointer_to(float32, job[_SCALARS])
        lr, eps, decay, decay_at_one = scalars[0], scalars[1], scalars[2], scalars[3]
        noise_key, turn, g = job[_NOISE_KEY], job[_TURN], row_buffer(width)

        while True:
            first = fetch_and_add(job, stretch)
            if first >= count:
                return
            # A row, or an unsorted bucket, belongs to the stretch in which it begins.
            stop, low = min(first + stretch, count), job[_UNSORTED_BITS]
            while 0 < first < stop and keys[first] >> low == keys[first - 1] >> low:
                first += 1
            while first < stop < count and keys[stop] >> low == keys[stop - 1] >> low:
                stop += 1

            begun = False
            for i in range(first, stop):
                if ahead:
                    later = keys[min(i + ahead, count - 1)]
                    prefetch_row(grad + (later & positions) * grad_pitch, grad_bytes)
                    prefetch_row(weight + (later >> bits) * weight_pitch, weight_bytes)
                    prefetch(state + (later >> bits) * state_pitch)
                    if counted:
                        prefetch(counter + (later >> bits) * counter_bytes)

                row, entry = keys[i] >> bits, grad + (keys[i] & positions) * grad_pitch
                if begun:
                    add_row(g, float32(1), entry, grad_as, width)
                else:
                    read_row(g, entry, grad_as, width)
                if sums_duplicates:
                    begun = i + 1 < stop and keys[i + 1] >> bits == row
                    if begun:
                        continue

                w, h = weight + row * weight_pitch, pointer_to(float32, state + row * state_pitch)
                if decays:
                    seen = float32(pointer_to(counter_type, counter)[row] if counted else 0)
                    add_row(g, decay_at_one / seen if seen > 0 else decay, w, weight_as, width)
                total = h[0] + sum_of_squares(g, width) * float32(1 / width)
                is_stalled, h[0] = total == h[0], total
                factor = -lr / (math.sqrt(total) + eps)
                if is_stochastic:
                    step = int64(np.float32(total).view(np.int32))
                    if is_stalled:
                        step += turn if sums_duplicates else turn + (keys[i] & positions)
                    add_to_row(w, factor, g, weight_as, width, step_key(noise_key, row, step))
                else:
                    add_to_row(w, factor, g, weight_as, width, None)

    return compile_job(rowwise_adagrad, "_".join(map(str, variant)))
