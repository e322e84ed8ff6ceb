"""Step on the host for a model that lives on a GPU.

It goes tile by tile, while the tile before goes to the device and the one after comes from it. A
buffer brings a tile's gradients, and its weights, which may have been written to since the last
step. The kernel overwrites those with the new weights. Each of the two buffers has its own link,
whose order keeps the next tile's arrival behind the last one's departure.

The parameters must be ordinary real tensors without gaps. An offloaded step waits for the
gradients, cannot be captured in a CUDA graph, and does not write unscaled gradients back. Later
work on the current stream waits for the last tile, and the host does not.
"""

from collections.abc import Iterator, Sequence
from ctypes import addressof, c_float
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwoptim import clipping, layout
from hwoptim.backends import fused_kernel
from hwoptim.kernels import (
    FOUND_INF,
    GRAD,
    PARAM,
    SLOTS,
    STEP,
    AddressTable,
    GroupTensors,
    Scalar,
    Variant,
)
from hwoptim.scan import OPAQUE, Scan
from hwoptim.state import StateSpec

# The first gradients and the last weights travel with nothing to hide behind, so a tile is small;
# at this size a launch still takes under 1% of it.
TILE = 1 << 22


class Link:
    """A queue of copies between the host and a device, made in order by the time `wait` returns.

    This class makes them at once, for devices without CUDA's streams, the CPU among them.
    """

    def begin(self) -> None:
        """Make later copies follow what the device has been given so far."""

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        torch._foreach_copy_(list(targets), list(sources))

    def wait(self) -> None:
        pass

    def end(self) -> None:
        """Make the device's later work follow the copies. The host does not wait."""


class StreamLink(Link):
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def begin(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()

    def end(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._stream)


def link_to(device: torch.device) -> Link:
    return StreamLink(device) if device.type == "cuda" else Link()


class _Piece(NamedTuple):
    """The elements of one tensor that a tile holds."""

    owner: int
    start: int
    stop: int


class _Tile:
    """Its pieces, their places in a buffer, and the kernel that steps them there."""

    def __init__(
        self, pieces: list[_Piece], params: Sequence[Tensor], buffer: Tensor, variant: Variant
    ) -> None:
        self._owners, starts, stops = np.array(pieces).T
        lengths, owners = (stops - starts).tolist(), self._owners.tolist()
        kernel = fused_kernel(torch.device("cpu"), variant, lengths, owners)
        if kernel is None:
            raise RuntimeError(f"This CPU has no kernel for {variant.dtypes[0]}: do not offload")
        self.kernel, self._pieces = kernel, pieces
        self._is_whole = [stop - start == params[owner].numel() for owner, start, stop in pieces]
        self._goes_on = pieces[-1].stop < params[pieces[-1].owner].numel()
        # A whole tensor's place has its shape, so that no step has to make a view of it.
        self.weights, self.grads = (
            [
                place.as_strided(params[owner].shape, params[owner].stride()) if whole else place
                for place, owner, whole in zip(
                    row.split(lengths), owners, self._is_whole, strict=True
                )
            ]
            for row in buffer[:, : sum(lengths)]
        )
        in_buffer = [[place.data_ptr() for place in row] for row in (self.weights, self.grads)]
        self._offsets = np.outer([*variant.itemsizes[SLOTS:], 0], starts)
        self._table = np.vstack([in_buffer, self._offsets])

    def pieces_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensors[owner] if is_whole else _flat(tensors[owner])[start:stop]
            for (owner, start, stop), is_whole in zip(self._pieces, self._is_whole, strict=True)
        ]

    def step(self, state: AddressTable, settings: Sequence[Scalar]) -> None:
        self._table[SLOTS:] = state[:, self._owners] + self._offsets
        if self._goes_on:
            # A kernel advances the counts that it is given. That is for a tensor's last tile.
            count = c_float(c_float.from_address(int(self._table[STEP, -1])).value)
            self._table[STEP, -1] = addressof(count)
        self.kernel.launch(self._table, settings)


class Pipeline:
    """Steps parameters like these, on one device and with one mix of dtypes."""

    def __init__(self, variant: Variant, params: Sequence[Tensor]) -> None:
        device, sizes = params[0].device, [param.numel() for param in params]
        self._links = link_to(device), link_to(device)
        buffers = _two_buffers(min(TILE, sum(sizes)), params[0].dtype, device)
        self._tiles = [
            _Tile(pieces, params, buffers[number % 2], variant)
            for number, pieces in enumerate(_cut(sizes))
        ]
        self._relaid = [
            index
            for index, grad in enumerate(_gradients(params))
            if not layout.is_flat(grad, params[index].stride())
        ]

    @property
    def backends(self) -> set[str]:
        return {f"{tile.kernel.description}, offloaded" for tile in self._tiles}

    def run(
        self, params: Sequence[Tensor], state: AddressTable, settings: Sequence[Scalar]
    ) -> None:
        """Step them. `state` has a row for each slot, the masters' and the step counts'."""
        grads = _gradients(params)
        for index in self._relaid:
            grads[index] = torch.empty_like(params[index]).copy_(grads[index])
        weights = [tile.pieces_of(params) for tile in self._tiles]

        def fetch(number: int) -> None:
            if number < len(self._tiles):
                tile = self._tiles[number]
                sources = weights[number] + tile.pieces_of(grads)
                self._links[number % 2].copy(tile.weights + tile.grads, sources)

        for number, link in enumerate(self._links):
            link.begin()
            fetch(number)
        for number, tile in enumerate(self._tiles):
            link = self._links[number % 2]
            link.wait()
            tile.step(state, settings)
            link.copy(weights[number], tile.weights)
            fetch(number + 2)
        for link in self._links:
            link.end()


def _two_buffers(length: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Allocate them, each with a row for weights and one for gradients."""
    pinned = device.type == "cuda"
    return [torch.empty(2, length, dtype=dtype, device="cpu", pin_memory=pinned) for _ in range(2)]


def _cut(sizes: Sequence[int]) -> Iterator[list[_Piece]]:
    """Each tile's pieces. An empty tensor has one too, as its steps are counted."""
    pieces, room = [], TILE
    for owner, size in enumerate(sizes):
        start = 0
        while True:
            stop = min(size, start + room)
            pieces.append(_Piece(owner, start, stop))
            start, room = stop, room - (stop - start)
            if not room:
                yield pieces
                pieces, room = [], TILE
            if stop == size:
                break
    if pieces:
        yield pieces


class OffloadPlan:
    """Sorts a group into pipelines, and again when its tensors change. It has a plan's methods."""

    has_prepared_state = True

    def __init__(self, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> None:
        self.spec, self.unscale = spec, unscale
        self.made_for = type(self), spec, unscale, len(group.params)
        self._scan = Scan(group)
        self._pipelines: list[tuple[Pipeline, list[int]]] = []

    @property
    def backends(self) -> set[str]:
        return {name for pipeline, _ in self._pipelines for name in pipeline.backends}

    def can_be_captured(self, group: GroupTensors) -> bool:
        return False

    def check(self, group: GroupTensors) -> None:
        scan = self._scan
        scan.read(group)
        # The scan does not see the gradient of a subclass, which has to be refused.
        unseen = np.flatnonzero(scan.fingerprints == OPAQUE).tolist()
        refused = any(group.params[index].grad is not None for index in unseen)
        if refused or not np.array_equal(scan.fingerprints, scan.planned):
            self._pipelines = self._sort_into_pipelines(group)
            scan.read(group)
            scan.planned[:] = scan.fingerprints

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        return clipping.grad_squares(group.params, grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Scalar]) -> None:
        # The host waits for the gradients anyway, so it may as well wait for these.
        settings = list(map(float, settings))
        if settings[FOUND_INF]:
            return
        for pipeline, batch in self._pipelines:
            params = [group.params[index] for index in batch]
            pipeline.run(params, self._scan.table[SLOTS:, batch], settings)

    def _sort_into_pipelines(self, group: GroupTensors) -> list[tuple[Pipeline, list[int]]]:
        batches: dict[tuple[torch.device, Variant], list[int]] = {}
        for index, param in enumerate(group.params):
            if param.grad is not None:
                column = _prepared_column(self.spec, group, index)
                dtypes = tuple(map(layout.element_dtype, column[:STEP]))
                variant = Variant(self.spec.rule.name, dtypes, self.unscale, "master")
                batches.setdefault((param.device, variant), []).append(index)
        pipelines = []
        for (_, variant), batch in batches.items():
            params = [group.params[index] for index in batch]
            if layout.overlapping(list(map(layout.span, params))).any():
                raise RuntimeError("Offloaded parameters must not share memory: list each once")
            pipelines.append((Pipeline(variant, params), batch))
        return pipelines


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _gradients(params: Sequence[Any]) -> list[Tensor]:
    return [param.grad for param in params]


def _prepared_column(spec: StateSpec, group: GroupTensors, index: int) -> list[Tensor]:
    param = group.params[index]
    strides = layout.dense_strides(param)
    if not layout.has_address(param) or param.is_complex() or not layout.is_flat(param, strides):
        raise RuntimeError(
            "Only ordinary real tensors without gaps can be offloaded: "
            "put this parameter in a group with offload=False"
        )
    spec.prepare(group, index)
    column = group.streams(index)
    if column[GRAD].dtype != column[PARAM].dtype:
        raise RuntimeError("An offloaded parameter's gradient must have the parameter's dtype")
    for key, tensor in zip(group.keys, column[SLOTS:STEP], strict=False):
        if not (layout.has_address(tensor) and layout.is_flat(tensor, strides)):
            flat = torch.empty_strided(param.shape, strides, dtype=tensor.dtype, device="cpu")
            group.state[param][key] = flat.copy_(tensor)
    return column
