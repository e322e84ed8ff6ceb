"""A step of Muon: a pass over a batch of matrices, their products, and a second pass.

Both passes are steps of SGD, so they run in its kernels, with every option that those have.

1. With Nesterov momentum, a rate of -1 and gradients that count for 1 - momentum, SGD updates
   Muon's momentum, and leaves the blend in a "weight" of zeros.
2. Without momentum, and with the orthogonal update as its gradient, SGD moves the real weight.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from hwoptim import clipping, layout, shards
from hwoptim.backends import fused_kernel
from hwoptim.kernels import GRAD, PARAM, STEP, AddressTable, GroupTensors, Kernel, Scalar, Variant
from hwoptim.muon.newton_schulz import Iteration, Scratch
from hwoptim.plain.elements import update_tensor
from hwoptim.plan import FusedPlan, PlainPlan, TableColumn
from hwoptim.rules import LOW_BITS

T = TypeVar("T")
_FIRST, _SECOND = range(2)

# By `adjust_lr_fn`: what multiplies the rate, for a matrix of these rows and columns.
SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
# The most elements in a batch, which bounds what a step allocates. A CPU gains nothing from a batch
# that outgrows its caches, and a GPU needs a large one to be full.
_BATCH_ON_A_CPU, _BATCH_ELSEWHERE = 1 << 20, 1 << 25


class _Settings(NamedTuple):
    """`kernels.COMMON_SETTINGS`, and then those of Muon's row in `hwoptim.rules`."""

    found_inf: Scalar
    grad_scale: Scalar
    noise_key: int
    grad_factor: Scalar
    lr: Scalar
    weight_decay: Scalar
    momentum: Scalar
    nesterov: bool
    ns_coefficients: tuple[float, float, float]
    eps: float
    ns_steps: int
    adjust_lr_fn: str | None
    ns_dtype: torch.dtype | str
    stacked: bool | None

    def matrices_in(self, shape: torch.Size) -> tuple[int, int, int]:
        """How many a parameter holds, and their rows and columns."""
        if self.stacked:
            return shape[:-2].numel(), shape[-2], shape[-1]
        return 1, shape[0], shape[1:].numel()

    def of_first_pass(self) -> tuple[Scalar, ...]:
        factor = self.grad_factor * (1 - self.momentum)
        common = self.found_inf, self.grad_scale, self.noise_key, factor
        return *common, -1.0, self.momentum, 0.0, 0.0, self.nesterov

    def of_second_pass(self, shape: torch.Size) -> tuple[Scalar, ...]:
        _, rows, columns = self.matrices_in(shape)
        scale = SCALES[self.adjust_lr_fn](rows, max(1, columns))
        return self.found_inf, 1.0, self.noise_key, scale, self.lr, 0.0, 0.0, self.weight_decay, 0.0


class _Batch:
    """Matrices that are alike in device, dtypes, shape and layout. It steps them in plain torch."""

    def __init__(self, indices: list[int], variant: Variant, strides: tuple[int, ...]) -> None:
        self.indices, self._variant, self._strides = indices, variant, strides

    def step(self, group: GroupTensors, settings: _Settings, scratch: Scratch) -> None:
        due = [index for index in self.indices if group.params[index].grad is not None]
        if not due:
            return
        param, whole = group.params[due[0]], group.whole(due[0])
        count, rows, columns = settings.matrices_in(whole.shape)
        asked = settings.ns_dtype, settings.ns_coefficients, settings.ns_steps, settings.eps
        iteration = Iteration((rows, columns), param.device, *asked)
        products = iteration.dtype
        # Until it is normalised, the blend needs fp32's range, and a dtype that stochastic rounding
        # leaves alone. Shards are gathered wide, so that all ranks agree on the dtype.
        wide = torch.promote_types(torch.promote_types(products, param.dtype), torch.float32)
        is_narrow = products == torch.bfloat16 and self._variant.weight_update != "stochastic"
        # Long runs make up for their error by rounding the blend once, where torch does twice.
        normalised_in = products if is_narrow and not iteration.has_long_runs else wide
        dtype = normalised_in if whole is param else wide
        blends = scratch.take("blends", (len(due), param.numel()), dtype, param.device).zero_()

        self._pass(_FIRST, group, due, blends, settings.of_first_pass())
        # The iteration commutes with transposing and with reordering columns, so where the rows
        # lie outermost or innermost in each matrix, memory can be taken as it is.
        if settings.stacked and param.ndim > 2:
            pitch, is_flat = self._strides[-2], self._strides[-2:] in ((columns, 1), (1, rows))
        else:
            pitch, is_flat = self._strides[0], self._strides[0] in (1, columns)
        if whole is param and is_flat:
            sides = (rows, columns) if pitch == columns else (columns, rows)
            matrices = blends.view(len(due) * count, *sides)
            updates = iteration.orthogonalise(matrices, scratch).view(blends.shape)
        else:
            updates = torch.empty_like(blends, dtype=products)
            pairs = self._laid_out(blends, param), self._laid_out(updates, param)
            for blend, update in zip(*pairs, strict=True):
                full = blend if whole is param else shards.gathered(blend, whole)
                matrices = full.reshape(count, rows, columns).to(normalised_in).contiguous()
                found = iteration.orthogonalise(matrices, scratch).view(full.shape)
                update.copy_(found if whole is param else shards.local_part(found, whole))
        self._pass(_SECOND, group, due, updates, settings.of_second_pass(whole.shape))

    def _laid_out(self, batch: Tensor, param: Tensor) -> Tensor:
        return batch.as_strided((len(batch), *param.shape), (param.numel(), *self._strides))

    def _of_passes(self, streams: Sequence[T], blend: T, update: T) -> tuple[list[T], list[T]]:
        """What each pass takes of a column: the first any scales, and the second any low bits."""
        param, grad, momentum, *rest = streams
        split = len(rest) - self._variant.coded
        return [blend, grad, momentum, *rest[split:]], [param, update, *rest[:split]]

    def _variants(self, dtype: str = "") -> tuple[Variant, Variant]:
        """The two passes' variants, with a batch in `dtype`. Plain torch needs no dtypes."""
        _, dtypes, unscale, how, coded = self._variant
        first, second = self._of_passes(dtypes, dtype, dtype) if dtypes else ((), ())
        return (
            Variant("sgd", tuple(first), unscale, "nearest" if how in LOW_BITS else how, coded),
            Variant("sgd", tuple(second), False, how),
        )

    def _pass(
        self,
        which: int,
        group: GroupTensors,
        due: list[int],
        batch: Tensor,
        settings: Sequence[Scalar],
    ) -> None:
        for index, matrix in zip(due, self._laid_out(batch, group.params[due[0]]), strict=True):
            *streams, count = group.streams(index)
            column = [*self._of_passes(streams, matrix, matrix)[which], count]
            update_tensor(self._variants()[which], column, settings, position=group.position(index))


class _FusedBatch(_Batch):
    """Its passes are one launch each, from the addresses that the plan's scan leaves in `table`."""

    def __init__(self, indices: list[int], column: TableColumn, table: AddressTable) -> None:
        super().__init__(indices, column.variant, column.strides)
        self._table, self._size = table, column.size
        # The batch's addresses take the place of the weights' and then of the gradients'.
        passes = self._of_passes(column.rows[:STEP], PARAM, GRAD)
        self._picks = [np.ix_([*rows, STEP], indices) for rows in passes]
        # None stands for a variant that cannot run here.
        self.kernels: dict[Variant, Kernel | None] = {}

    def _pass(
        self,
        which: int,
        group: GroupTensors,
        due: list[int],
        batch: Tensor,
        settings: Sequence[Scalar],
    ) -> None:
        variant = self._variants(layout.element_dtype(batch))[which]
        if variant not in self.kernels:
            sizes, positions = [self._size] * len(self.indices), map(group.position, self.indices)
            self.kernels[variant] = fused_kernel(batch.device, variant, sizes, list(positions))
        if (kernel := self.kernels[variant]) is None:
            super()._pass(which, group, due, batch, settings)
            return
        table = self._table[self._picks[which]]
        places = np.arange(len(due)) * self._size * batch.itemsize
        table[PARAM if which == _FIRST else GRAD, table[STEP] != 0] = batch.data_ptr() + places
        kernel.launch(table, settings)


class PlainMuonPlan(PlainPlan):
    """Steps a group in batches of like matrices."""

    _fused: Sequence[_FusedBatch] = ()

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        return clipping.grad_squares(group.params, grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Any]) -> None:
        variants = {i: self._variant(group.streams(i), dtypes=()) for i in self._due}
        plain = [_Batch(*batch) for batch in _in_batches(group, variants)]
        scratch = Scratch()
        # In the order of the parameters, in which every rank gathers its shards.
        for batch in sorted([*self._fused, *plain], key=lambda batch: batch.indices[0]):
            batch.step(group, _Settings(*settings), scratch)


class MuonPlan(PlainMuonPlan, FusedPlan):
    @property
    def backends(self) -> set[str]:
        return super().backends | {k.description if k else "plain torch" for k in self._kernels()}

    def can_be_captured(self, group: GroupTensors) -> bool:
        has_run = all(batch.kernels for batch in self._fused)
        ready = all(kernel.can_be_captured() for kernel in self._kernels() if kernel)
        return has_run and ready and super().can_be_captured(group)

    def _kernels(self) -> list[Kernel | None]:
        return [kernel for batch in self._fused for kernel in batch.kernels.values()]

    def _sort_into_launches(
        self, group: GroupTensors, columns: dict[int, TableColumn | None]
    ) -> tuple[list[Any], list[int]]:
        """Sort into batches, which take the place of launches."""
        in_turn = self._sharing(columns)
        flat = {
            index: column
            for index, column in sorted(columns.items())
            if column and not column.staged and index not in in_turn
        }
        batches = _in_batches(group, {index: column.variant for index, column in flat.items()})
        self._fused = [_FusedBatch(each, flat[each[0]], self._scan.table) for each, *_ in batches]
        return [], sorted(columns.keys() - flat.keys())


def _in_batches(
    group: GroupTensors, variants: dict[int, Variant]
) -> Iterator[tuple[list[int], Variant, tuple[int, ...]]]:
    alike: defaultdict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, variant in variants.items():
        param = group.params[index]
        # A shard is gathered by itself.
        alone = -1 if group.whole(index) is param else index
        key = variant, layout.dense_strides(param), param.shape, param.device, param.dtype, alone
        alike[key].append(index)
    for (variant, strides, shape, device, *_), indices in alike.items():
        room = _BATCH_ON_A_CPU if device.type == "cpu" else _BATCH_ELSEWHERE
        length = max(1, room // max(1, shape.numel()))
        for start in range(0, len(indices), length):
            yield indices[start : start + length], variant, strides
