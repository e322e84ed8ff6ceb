"""The chunk loop that every Triton rule shares. One program updates one chunk of one tensor.

The sizes are fixed, not autotuned: a tuner would run the update several times on live weights.
"""

import triton
import triton.language as tl

CHUNK = 8192
TILE = 1024
WARPS = 4


@triton.jit(do_not_specialize=["tensors"])
def walk(
    settings: tl.tensor,
    table: tl.tensor,
    chunk_map: tl.tensor,
    tensors: tl.tensor,
    PREPARE: tl.constexpr,
    UPDATE: tl.constexpr,
    DTYPES: tl.constexpr,
    PRECISION: tl.constexpr,
    UNSCALE: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`chunk_map` holds, per tensor, its size, first chunk and finished chunks; then each
    chunk's tensor. `table` holds, per tensor, each stream's address and then its step count's.
    """
    found_inf = tl.load(settings)
    if found_inf == 0:
        chunk = tl.program_id(0)
        tensor = tl.load(chunk_map + 3 * tensors + chunk)
        size = tl.load(chunk_map + tensor)
        first = (chunk - tl.load(chunk_map + tensors + tensor)) * CHUNK
        count = tl.minimum(size - first, CHUNK).to(tl.int32)

        entry = table + tensor * (len(DTYPES) + 1)
        streams = ()
        low_bits = tl.zeros((), tl.int64)
        for stream in tl.static_range(len(DTYPES)):
            address = tl.load(entry + stream) + first * (DTYPES[stream].primitive_bitwidth // 8)
            streams = streams + (address,)  # type: ignore[assignment]
            low_bits |= address & 15
        counter = tl.load(entry + len(DTYPES)).to(tl.pointer_type(tl.float32))
        step = tl.load(counter) + 1
        factors = PREPARE(settings, step.to(tl.float64), PRECISION)

        # Only whole, aligned tiles get 128-bit accesses, so they have a loop of their own.
        whole = tl.where(low_bits == 0, count // TILE, 0)
        tile = 0
        while tile < whole:
            offsets = tile * TILE + tl.arange(0, TILE)
            UPDATE(streams, offsets, None, factors, DTYPES, PRECISION, UNSCALE)
            tile += 1
        while tile * TILE < count:
            offsets = tile * TILE + tl.arange(0, TILE)
            UPDATE(streams, offsets, offsets < count, factors, DTYPES, PRECISION, UNSCALE)
            tile += 1

        # The last of a tensor's programs to finish advances its count: by then all have read it.
        tl.debug_barrier()
        finished = chunk_map + 2 * tensors + tensor
        if (tl.atomic_add(finished, 1) + 1) * CHUNK >= size:
            tl.store(counter, step)
            tl.store(finished, 0)
