"""The in-place probe on a GPU."""

from collections.abc import Callable, Sequence

import triton
import triton.language as tl
from torch import Tensor

TILE, WARPS = 1024, 4


@triton.jit
def subtract_in_place(
    source: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, TILE: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    value, x, y, z = tl.load(source + i), tl.load(a + i), tl.load(b + i), tl.load(c + i)
    tl.store(a + i, value - x)
    tl.store(b + i, value - y)
    tl.store(c + i, value - z)


def bind(streams: Sequence[Tensor]) -> Callable[[], object]:
    """The streams' length must be a multiple of `TILE`."""
    return lambda: subtract_in_place[(len(streams[0]) // TILE,)](*streams, TILE, num_warps=WARPS)
