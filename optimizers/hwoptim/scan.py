"""Read every tensor's address, and notice any change to what a plan was made for.

Users swap `.data`, offload state and replace gradients between steps, so nothing about a tensor
can be assumed to last, and a stale address would corrupt memory. Asking each tensor in Python
costs several times the update of a small one; `cpu.native_scan` asks torch's library.
"""

import ctypes
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwoptim import layout
from hwoptim.kernels import GRAD, GroupTensors

OFF_SWITCH = "HWOPTIM_NO_NATIVE_SCAN"
# The fingerprints of a parameter without a gradient, and of one whose gradient cannot be seen,
# such as a DTensor. All others are larger.
IDLE, OPAQUE = 0, 1
CHANGED = -1


class DTensors(NamedTuple):
    """What a scan needs to know to read the shards inside a group's DTensors."""

    kind: type
    # How many bytes into such an object the pointers to its shard and to its spec lie.
    shard_slot: int
    spec_slot: int
    # The very spec that each parameter must have.
    specs: list[Any]
    # What each gradient's placements must equal. A reading replaces them with equal ones.
    placements: list[Any]


def offset_of(item: object, address: int, size: int) -> int | None:
    """Where the pointer to an object lies in some memory, if there is just one."""
    words = (ctypes.c_void_p * (size // 8)).from_address(address)
    places = [8 * place for place, word in enumerate(words) if word == id(item)]
    return places[0] if len(places) == 1 else None


class Scan:
    """The results for one group, which every reading overwrites."""

    def __init__(self, group: GroupTensors) -> None:
        self.rows, self.columns = 2 + len(group.keys), len(group.params)
        self._buffer = np.zeros((self.rows + 2, self.columns), np.int64)
        # Whether torch's threads may share the reading.
        self.on_threads = False
        self.through: DTensors | None = None
        self.address = self._buffer.ctypes.data
        self.table = self._buffer[: self.rows]
        # A fingerprint covers all of a column but its gradient's address, which moves. `planned`
        # is for the reader to fill, with those that it knows how to launch.
        self.fingerprints, self.planned = self._buffer[self.rows :]

    def read(self, group: GroupTensors) -> int:
        """The number of columns with a gradient, or CHANGED if one of them is not as planned.

        It bumps those parameters' versions. Autograd cannot see the writes through raw addresses
        that follow, and would otherwise use stale saved weights.
        """
        reader = fastest_reader() if isinstance(group.state, dict) else read_in_python
        return reader(self, group)

    def read_through(self, group: GroupTensors, dtensors: DTensors) -> int:
        """`read`, of the DTensors' shards. Python's reader cannot, and says CHANGED."""
        if fastest_reader() is read_in_python or not isinstance(group.state, dict):
            return CHANGED
        self.through = dtensors
        try:
            return self.read(group)
        finally:
            self.through = None


Reader = Callable[[Scan, GroupTensors], int]


def read_in_python(scan: Scan, group: GroupTensors) -> int:
    scan.table.fill(0)
    for index, param in enumerate(group.params):
        if not layout.has_address(param):
            scan.fingerprints[index] = OPAQUE
        elif param.grad is None:
            scan.fingerprints[index] = IDLE
        else:
            torch.autograd.graph.increment_version(param)
            column = group.column(index)
            addresses = [t.data_ptr() if layout.is_stream(t) else 0 for t in column]
            scan.table[:, index] = addresses
            del addresses[GRAD]
            scan.fingerprints[index] = abs(hash((*map(_traits, column), *addresses))) >> 1 | 2
    found = scan.fingerprints
    changed = ((found != IDLE) & (found != scan.planned)).any()
    return CHANGED if changed else int((found > OPAQUE).sum())


def _traits(t: Tensor) -> tuple[object, ...]:
    if not layout.is_stream(t):
        return ()
    bytes_held = t.untyped_storage().nbytes()
    return t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj(), bytes_held


@cache
def fastest_reader() -> Reader:
    # The native reader counts on the GIL to keep other threads from freeing a tensor.
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if os.environ.get(OFF_SWITCH, "0") not in ("", "0") or not has_gil:
        return read_in_python
    from hwoptim.cpu.native_scan import native_reader

    if (reader := native_reader()) is None:
        return read_in_python
    # In a thread of its own, which none of the caller's torch modes reach.
    with ThreadPoolExecutor(1) as pool:
        if pool.submit(_agrees_with_python, reader).result():
            return reader
    warnings.warn(
        f"hwoptim's fast reading of tensors is wrong for torch {torch.__version__}, so it is off, "
        f"and steps over many small tensors are slower. Set {OFF_SWITCH}=1 to silence this",
        stacklevel=1,
    )
    return read_in_python


def _agrees_with_python(reader: Reader) -> bool:
    """Try it, as a function of torch's could change its meaning, and so ruin a model."""
    group = GroupTensors([], {}, {}, ["slot", "step"])
    group.params.extend(torch.zeros(4, 4, dtype=torch.complex64, device="cpu") for _ in range(2))
    native, python = Scan(group), Scan(group)
    for _ in _changes_to(group):
        wanted, version = read_in_python(python, group), group.params[0]._version
        found = reader(native, group)
        bumped = group.params[0]._version == version + (group.params[0].grad is not None)
        if not (found == wanted and bumped and np.array_equal(native.table, python.table)):
            return False
        for scan in (native, python):
            scan.planned[:] = scan.fingerprints
    return True


def _changes_to(group: GroupTensors) -> Iterator[None]:
    """Alter one thing that a reader must notice, or must pass over, between yields."""
    param = group.params[0]
    grad, slot = torch.zeros_like(param), param.new_zeros(20)[4:].view(4, 4)
    group.counts[param] = {"step": torch.zeros((), dtype=torch.float32, device="cpu")}
    group.state[param] = state = {"slot": slot}
    for param.grad in (grad, grad.clone(), grad.T, grad, grad.conj(), grad, None):
        yield
    param.grad = grad
    for other in (slot._neg_view(), slot.view(torch.float64), slot[:2], slot.clone()):
        for state["slot"] in (slot, other):
            yield
    grad.untyped_storage().resize_(1024)
    yield
