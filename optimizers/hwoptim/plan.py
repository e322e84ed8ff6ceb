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
from hwoptim.survey import fastest_survey

# The row, the launch's column and the wanted strides of a tensor that goes through a flat copy.
_Staged = tuple[int, int, tuple[int, ...]]


@dataclass
class _Launch:
    kernel: Kernel
    columns: NDArray[np.intp]
    staged: list[_Staged]


class Plan:
    """The launches for one group. It holds no tensor, so moving or dropping one frees it."""

    def __init__(self, rule: Rule, tensors: GroupTensors, *, unscale: bool, fuse: bool) -> None:
        self._rule, self.unscale, self.fuse = rule, unscale, fuse
        self._launches: list[_Launch] = []
        columns = tensors.columns()
        addressed = [
            index
            for index, column in enumerate(columns)
            if fuse and all(map(layout.has_address, column))
        ]
        self._plain = sorted(set(range(len(columns))) - set(addressed))

        # Parameters that share memory are updated one after another, as torch's loop does.
        shared = layout.overlapping([tensors.params[index] for index in addressed])
        batches: defaultdict[tuple[torch.device, Variant, int], list[int]] = defaultdict(list)
        for index, alone in zip(addressed, shared, strict=True):
            dtypes = tuple(map(layout.element_dtype, columns[index][:STEP]))
            variant = Variant(rule.name, dtypes, unscale)
            batches[tensors.params[index].device, variant, index if alone else -1].append(index)
        for (device, variant, _), batch in batches.items():
            sizes = [layout.element_count(tensors.params[index]) for index in batch]
            if kernel := fused_kernel(device, variant, sizes):
                staged = _to_stage([columns[index] for index in batch])
                self._launches.append(_Launch(kernel, np.array(batch), staged))
            else:
                self._plain += batch

        self._survey = fastest_survey()
        _, self._fingerprint = self._survey(tensors)

    @property
    def backends(self) -> set[str]:
        fused = {launch.kernel.description for launch in self._launches}
        return fused | {"plain torch"} if self._plain else fused

    def try_run(self, tensors: GroupTensors, settings: Any) -> bool:
        """Take the step, or return False if these are not the tensors that were planned for."""
        addresses, fingerprint = self._survey(tensors)
        if fingerprint != self._fingerprint:
            return False
        # Autograd cannot see writes through raw addresses, and would use stale saved weights.
        torch.autograd.graph.increment_version(tensors.params)
        for launch in self._launches:
            whole = len(launch.columns) == addresses.shape[1]
            own = addresses if whole else addresses[:, launch.columns]
            self._run(launch, own, tensors, settings)
        for index in self._plain:
            self._rule.apply_plain(tensors.column(index), settings, self.unscale)
        return True

    def _run(
        self, launch: _Launch, addresses: AddressTable, tensors: GroupTensors, settings: Any
    ) -> None:
        copies = []
        for row, column, strides in launch.staged:
            tensor = tensors.column(launch.columns[column])[row]
            flat = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
            addresses[row, column] = flat.data_ptr()
            copies.append((row, tensor, flat))
        launch.kernel.launch(addresses, settings)
        for row, tensor, flat in copies:
            if row != GRAD or self.unscale:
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
