"""A parallel, stable sort of row indices, which also finds those that are out of range.

The result is one key per entry: its row, above the bits of its position. Entries are dealt into
buckets by the top bits of their rows, and each bucket is then radix-sorted inside a core's cache.
The work depends on the number of entries, and hardly on the size of the table.
"""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import int32, int64, uint64
from numba.core import cgutils
from numpy.typing import NDArray
from torch import Tensor

from hwoptim.cpu.callbacks import compile_job, emitter, run_on_threads
from hwoptim.cpu.memory import (
    CACHE_LINE,
    Values,
    address_of,
    copy_bytes,
    emit_prefetch,
    fetch_and_add,
    gather,
    pointer_to,
    zeroed_stack,
)

# A bucket of this many keys, its copy and its tallies stay in the L2 cache.
_BUCKET_KEYS = 2048
# Buckets that stay unsorted should be many: each then spans fewer pages, and threads end together.
_FEWEST_UNSORTED_BUCKETS = 255
_MOST_BUCKET_BITS = 11
_MOST_DIGIT_BITS = 12
_PLACES_BYTES, _TALLY_BYTES = 8 << _MOST_BUCKET_BITS, 8 << _MOST_DIGIT_BITS
_KEYS_PER_THREAD = 1 << 14
_INSERTION_SORT_KEYS = 24

# A job is an array of these int64 fields. From _INDICES on they are addresses.
_CURSOR, _REFUSED, _DEALING, _COUNT, _ROWS, _WIDE, _SLICES, _BUCKETS = range(8)
_POSITION_BITS, _LOW_BITS, _INDICES, _PLACES, _KEYS = range(8, 13)


class Keys(NamedTuple):
    values: NDArray[np.int64]
    # Keys that agree above so many bits lie together, in the order of their positions.
    unsorted_bits: int


def position_bits(count: int) -> int:
    return (count - 1).bit_length()


def keys_fit(count: int, rows: int) -> bool:
    return position_bits(count) + rows.bit_length() < 64


def keys_of_every_row(rows: int) -> Keys:
    bits = position_bits(rows)
    return Keys(np.arange(rows, dtype=np.int64) * ((1 << bits) + 1), bits)


def sorted_keys(indices: Tensor, rows: int, *, shared_by: int = 0) -> Keys | None:
    """Sort contiguous indices, at least one. Returns None if one is outside the table.

    With `shared_by`, the buckets stay unsorted if that many threads can share them evenly.
    """
    count, row_bits = indices.shape[0], max(rows - 1, 0).bit_length()
    wanted = max(count // _BUCKET_KEYS, _FEWEST_UNSORTED_BUCKETS if shared_by else 0)
    low_bits = row_bits - min(wanted.bit_length(), _MOST_BUCKET_BITS, row_bits)
    buckets = (max(rows - 1, 0) >> low_bits) + 1
    slices = max(1, min(torch.get_num_threads(), count // _KEYS_PER_THREAD))
    # For each slice of the indices and each bucket: first a tally, then where the next key goes.
    places = np.zeros((slices, buckets), np.int64)
    # With the spare room, in one block: glibc keeps that for the next call, but would return two
    # to the system, to be paged in anew each time.
    keys = np.empty(2 * count, np.int64)[:count]
    sizes = count, rows, indices.itemsize == 8, slices, buckets, position_bits(count), low_bits
    addresses = indices.data_ptr(), address_of(places), address_of(keys)
    job = array("q", [0, 0, 0, *sizes, *addresses])

    def run(function: Callable[[Any], None]) -> None:
        job[_CURSOR] = 0
        run_on_threads(compile_job(function).address, address_of(job), parallel=slices > 1)

    run(_tally_or_deal)
    if job[_REFUSED]:
        return None
    is_even = shared_by == 1 or 0 < 2 * shared_by * int(places.sum(0).max()) <= count
    # Within a bucket an earlier slice comes first, which keeps the sort stable.
    by_bucket = places.T
    np.subtract(by_bucket.cumsum().reshape(buckets, slices), by_bucket, out=by_bucket)
    job[_DEALING] = True
    run(_tally_or_deal)
    if is_even:
        return Keys(keys, position_bits(count) + low_bits)
    run(_sort_buckets)
    return Keys(keys, position_bits(count))


@emitter()
def _deal(
    builder: IRBuilder, keys: Values, shift: Value, mask: Value, places: Value, target: Value
) -> None:
    """Store each key at the next place for its digit.

    The places of all are found before any is stored, as loads tend to wait for a store whose
    address is not yet known.
    """
    word, slots = ir.IntType(64), []
    for key in keys:
        counter = builder.gep(places, [builder.and_(builder.lshr(key, shift), mask)])
        place = builder.load(counter)
        builder.store(builder.add(place, word(1)), counter)
        slots.append(builder.gep(target, [place]))
    for key, slot in zip(keys, slots, strict=True):
        builder.store(key, slot)
        # There are more buckets than a hardware prefetcher follows.
        start = builder.bitcast(slot, cgutils.voidptr_t)
        emit_prefetch(builder, builder.gep(start, [word(CACHE_LINE)]))


def _tally_or_deal(job: Any) -> None:
    count, rows, slices, wide = job[_COUNT], job[_ROWS], job[_SLICES], job[_WIDE]
    low_bits, shift, dealing = job[_LOW_BITS], job[_POSITION_BITS], job[_DEALING]
    longs, ints = pointer_to(int64, job[_INDICES]), pointer_to(int32, job[_INDICES])
    keys, size = pointer_to(int64, job[_KEYS]), 8 * job[_BUCKETS]
    # A copy, as a core's prefetcher would keep taking the next slice's places from its thread.
    own = zeroed_stack(_PLACES_BYTES)
    places = pointer_to(int64, own)
    while True:
        part = fetch_and_add(job, 1)
        if part >= slices:
            return
        copy_bytes(own, job[_PLACES] + part * size, size)
        first, stop = count * part // slices, count * (part + 1) // slices
        if dealing:
            rest = stop - (stop - first & 3)
            for i in range(first, rest, 4):
                at = i, i + 1, i + 2, i + 3
                a, b, c, d = gather(longs, at) if wide else gather(ints, at)
                four = a << shift | i, b << shift | i + 1, c << shift | i + 2, d << shift | i + 3
                _deal(four, shift + low_bits, -1, places, keys)
            for i in range(rest, stop):
                row = longs[i] if wide else ints[i]
                _deal((row << shift | i,), shift + low_bits, -1, places, keys)
        else:
            for position in range(first, stop):
                row = longs[position] if wide else ints[position]
                if uint64(row) >= uint64(rows):
                    job[_REFUSED] = 1
                    return
                places[row >> low_bits] += 1
        copy_bytes(job[_PLACES] + part * size, own, size)


def _sort_buckets(job: Any) -> None:
    buckets, low_bits, lowest = job[_BUCKETS], job[_LOW_BITS], job[_POSITION_BITS]
    # Dealing has left the last slice's places at the ends of the buckets.
    ends = pointer_to(int64, job[_PLACES] + 8 * (job[_SLICES] - 1) * buckets)
    tallies = pointer_to(int64, zeroed_stack(_TALLY_BYTES))
    spare = spare_keys = 0
    while True:
        bucket = fetch_and_add(job, 1)
        if bucket >= buckets:
            return
        first = ends[bucket - 1] if bucket else 0
        count, home = ends[bucket] - first, job[_KEYS] + 8 * first
        if count <= _INSERTION_SORT_KEYS:
            keys = pointer_to(int64, home)
            for i in range(1, count):
                key, place = keys[i], i
                while place and keys[place - 1] > key:
                    keys[place] = keys[place - 1]
                    place -= 1
                keys[place] = key
            continue

        # An earlier bucket's spare room is still in the cache, so it serves for as long as it fits.
        if count > spare_keys:
            spare, spare_keys = home + 8 * job[_COUNT], count
        widest = _MOST_DIGIT_BITS if count > 512 else 8
        passes = (low_bits + widest - 1) // widest
        source_at, target_at = home, spare
        for done in range(passes):
            digit_bits = (low_bits + passes - 1) // passes
            shift, mask = min(lowest + done * digit_bits, 63), (1 << digit_bits) - 1
            source, target = pointer_to(int64, source_at), pointer_to(int64, target_at)
            for digit in range(mask + 1):
                tallies[digit] = 0
            for i in range(count):
                tallies[source[i] >> shift & mask] += 1
            place = 0
            for digit in range(mask + 1):
                place, tallies[digit] = place + tallies[digit], place
            for i in range(0, count & -4, 4):
                _deal(gather(source, (i, i + 1, i + 2, i + 3)), shift, mask, tallies, target)
            for i in range(count & -4, count):
                _deal((source[i],), shift, mask, tallies, target)
            source_at, target_at = target_at, source_at
        if source_at != home:
            copy_bytes(home, source_at, 8 * count)
