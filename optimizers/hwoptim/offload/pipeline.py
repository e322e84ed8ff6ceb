"""Step tile by tile, while the tile before goes to the device and the one after comes from it.

A buffer brings a tile's gradients, and its weights, which may have been written to since the last
step. The kernel overwrites those with the new weights. Each of the two buffers has its own link,
whose order keeps the next tile's arrival behind the last one's departure.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwoptim.backends import fused_kernel
from hwoptim.kernels import SLOTS, AddressTable, Kernel, Scalar, Variant
from hwoptim.offload import links

# The first gradients and the last weights travel with nothing to hide behind, so a tile is small;
# at this size a launch still takes under 1% of it.
TILE = 1 << 22


@dataclass(frozen=True)
class _Tile:
    kernel: Kernel
    # For each piece of a tensor: which tensor, where it starts there, and its places in the buffer.
    owners: NDArray[np.int64]
    starts: NDArray[np.int64]
    weights: list[Tensor]
    grads: list[Tensor]

    def pieces(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        spans = zip(self.owners.tolist(), self.starts.tolist(), self.weights, strict=True)
        return [tensors[owner][start : start + len(place)] for owner, start, place in spans]


class Pipeline:
    """For tensors of these sizes, on one device and with one mix of dtypes."""

    def __init__(self, device: torch.device, variant: Variant, sizes: Sequence[int]) -> None:
        self._itemsizes = np.array(variant.itemsizes[SLOTS:])[:, None]
        self._links = links.link_to(device), links.link_to(device)
        buffers = _two_buffers(min(TILE, sum(sizes)), getattr(torch, variant.dtypes[0]), device)
        self._tiles = []
        for number, pieces in enumerate(_cut(sizes)):
            owners, starts, lengths = np.array(pieces).T
            kernel = fused_kernel(torch.device("cpu"), variant, lengths.tolist(), owners.tolist())
            if kernel is None:
                raise RuntimeError(
                    f"This CPU has no kernel for {variant.dtypes[0]}: do not offload"
                )
            rows = buffers[number % 2][:, : lengths.sum()]
            weights, grads = (list(row.split(lengths.tolist())) for row in rows)
            self._tiles.append(_Tile(kernel, owners, starts, weights, grads))

    @property
    def backends(self) -> set[str]:
        return {f"{tile.kernel.description}, offloaded" for tile in self._tiles}

    def run(
        self,
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        state: AddressTable,
        step_counts: list[Tensor],
        settings: Sequence[Scalar],
    ) -> None:
        """Weights and gradients are flat. `state` has a row per slot, and the master weights'."""
        steps = np.array([count.item() for count in step_counts], np.float32)

        def fetch(number: int) -> None:
            if number < len(self._tiles):
                tile = self._tiles[number]
                sources = tile.pieces(weights) + tile.pieces(grads)
                self._links[number % 2].copy(tile.weights + tile.grads, sources)

        for number, link in enumerate(self._links):
            link.begin()
            fetch(number)
        for number, tile in enumerate(self._tiles):
            link = self._links[number % 2]
            in_buffer = [[place.data_ptr() for place in row] for row in (tile.weights, tile.grads)]
            # A kernel advances the counts that it is given, and a tensor may span several tiles.
            counts = steps[tile.owners]
            counts_at = counts.ctypes.data + counts.itemsize * np.arange(len(counts))
            in_state = state[:, tile.owners] + tile.starts * self._itemsizes
            link.wait()
            tile.kernel.launch(np.vstack([in_buffer, in_state, counts_at]), settings)
            link.copy(tile.pieces(weights), tile.weights)
            fetch(number + 2)
        for link in self._links:
            link.end()
        torch._foreach_add_(step_counts, 1)


def _two_buffers(length: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Each has a row for weights, and one for gradients."""
    pinned = device.type == "cuda"
    return [torch.empty(2, length, dtype=dtype, device="cpu", pin_memory=pinned) for _ in range(2)]


def _cut(sizes: Sequence[int]) -> Iterator[list[tuple[int, int, int]]]:
    """Each tile's pieces: a tensor's index, a start in it and a length."""
    pieces, room = [], TILE
    for owner, size in enumerate(sizes):
        start = 0
        while start < size:
            length = min(size - start, room)
            pieces.append((owner, start, length))
            start, room = start + length, room - length
            if not room:
                yield pieces
                pieces, room = [], TILE
    if pieces:
        yield pieces
