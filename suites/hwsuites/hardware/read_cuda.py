"""Add up a buffer's 64-bit words on a GPU."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

# Each thread has four 16-byte loads in flight.
TILE, WARPS = 2048, 8


@triton.jit
def add_up(
    words: tl.tensor, totals: tl.tensor, tiles: int, reads: int, each: int, TILE: tl.constexpr
) -> None:
    read = tl.program_id(0) * each
    end = tl.minimum(read + each, reads)
    total = tl.zeros((TILE,), tl.int64)
    # Not `range`, which Triton 3.6's interpreter cannot run over such values under NumPy 2.4.
    while read < end:
        tile = words + tl.cast(read % tiles, tl.int64) * TILE
        # Past the L1 caches, whose sum would be mistaken for a part of the L2.
        total += tl.load(tile + tl.arange(0, TILE), cache_modifier=".cg")
        read += 1
    tl.store(totals + tl.program_id(0), tl.sum(total))


def bind(words: Tensor, passes: int, blocks: int | None = None) -> Callable[[], Tensor]:
    """The result's sum is the words', `passes` times. Their count must be a multiple of `TILE`.

    By default a block reads one tile. With longer ones, blocks of different passes would run
    together and hit each other's lines, which makes the L2 seem larger than it is.
    """
    tiles = len(words) // TILE
    reads = tiles * passes
    each = triton.cdiv(reads, blocks) if blocks else 1
    totals = torch.zeros(triton.cdiv(reads, each), dtype=torch.int64, device=words.device)

    def run() -> Tensor:
        add_up[(len(totals),)](words, totals, tiles, reads, each, TILE, num_warps=WARPS)
        return totals

    return run
