"""Sort a parameter group into launches, and notice when that has to be done again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwoptim import layout
from hwoptim.backends import fused_kernel
from hwoptim.rule import GRAD, PARAM, STEP, AddressTable, GroupTensors, Kernel, Rule, Variant
from hwoptim.survey import survey

# The row, the launch's column and the wanted strides of a tensor that goes through a flat copy.
_Staged = tuple[int, int, tuple[int, ...]]


@dataclass
class _Launch:
    kernel: Kernel
    columns: NDArray[np.intp]
    staged: list[_Staged]


class Plan:
    """The launches for one group. It holds no tensor, so moving or dropping one frees it."""

    def __init__(self, rule: Rule, group: GroupTensors, *, unscale: bool, fuse: bool) -> None:
        self._rule, self._kind = rule, (unscale, fuse)
        self._launches: list[_Launch] = []
        self._plain: list[int] = []
        self._ran_plain = False

        columns: dict[int, list[Tensor]] = {}
        for index, param in enumerate(group.params):
            if not (fuse and layout.has_address(param)):
                self._plain.append(index)
            elif param.grad is not None:
                group.prepare(param)
                column = group.column(index)
                if all(map(layout.has_address, column)) and isinstance(group.state[param], dict):
                    columns[index] = column
                else:
                    self._plain.append(index)

        # Parameters that share memory or a step count are updated in turn, as in torch's loop.
        shared = layout.overlapping([column[PARAM] for column in columns.values()])
        shared |= layout.overlapping([column[STEP] for column in columns.values()])
        batches: defaultdict[tuple[torch.device, Variant, int], list[int]] = defaultdict(list)
        for (index, column), alone in zip(columns.items(), shared, strict=True):
            variant = Variant(rule.name, tuple(map(layout.element_dtype, column[:STEP])), unscale)
            batches[column[PARAM].device, variant, index if alone else -1].append(index)
        for (device, variant, _), batch in batches.items():
            sizes = [layout.element_count(group.params[index]) for index in batch]
            if kernel := fused_kernel(device, variant, sizes):
                staged = _to_stage([columns[index] for index in batch])
                self._launches.append(_Launch(kernel, np.array(batch), staged))
            else:
                self._plain += batch

        _, self._fingerprint = survey(group)

    @property
    def backends(self) -> set[str]:
        fused = {launch.kernel.description for launch in self._launches}
        return fused | {"plain torch"} if self._ran_plain else fused

    def try_run(self, group: GroupTensors, settings: Any, *, unscale: bool, fuse: bool) -> bool:
        """Take the step, or return False if it is not the one that was planned for."""
        addresses, fingerprint = survey(group)
        if fingerprint != self._fingerprint or (unscale, fuse) != self._kind:
            return False
        # The survey cannot see into these, so they are checked at every step.
        plain = [index for index in self._plain if group.params[index].grad is not None]
        self._ran_plain = bool(plain)
        for index in plain:
            group.prepare(group.params[index])

        for launch in self._launches:
            _run(launch, group, addresses, settings, writes_grad=unscale)
        for index in plain:
            self._rule.apply_plain(group.column(index), settings, unscale)
        return True


def _run(
    launch: _Launch,
    group: GroupTensors,
    addresses: AddressTable,
    settings: Any,
    *,
    writes_grad: bool,
) -> None:
    params = group.params
    if len(launch.columns) < len(params):
        params = list(map(params.__getitem__, launch.columns.tolist()))
        addresses = addresses[:, launch.columns]
    # Autograd cannot see writes through raw addresses, and would use stale saved weights.
    torch.autograd.graph.increment_version(params)

    copies = []
    for row, column, strides in launch.staged:
        tensor = group.column(launch.columns[column])[row]
        flat = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        addresses[row, column] = flat.data_ptr()
        copies.append((row, tensor, flat))
    launch.kernel.launch(addresses, settings)
    for row, tensor, flat in copies:
        if row != GRAD or writes_grad:
            tensor.copy_(flat)


def _to_stage(columns: Sequence[Sequence[Tensor]]) -> list[_Staged]:
    staged = []
    for position, column in enumerate(columns):
        strides = layout.dense_strides(column[PARAM])
        staged += [
            (row, position, strides)
            for row, tensor in enumerate(column[:STEP])
            if not layout.is_flat(tensor, strides)
        ]
    return staged
