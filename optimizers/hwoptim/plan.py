"""Sort a parameter group into launches, and revise that when its tensors change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwoptim import clipping, layout
from hwoptim.backends import fused_kernel
from hwoptim.kernels import (
    GRAD,
    PARAM,
    SLOTS,
    STEP,
    AddressTable,
    GroupTensors,
    Kernel,
    Scalar,
    Variant,
)
from hwoptim.plain.elements import update_tensor
from hwoptim.rules import LOW_BITS
from hwoptim.scan import CHANGED, IDLE, OPAQUE, DTensors, Scan
from hwoptim.state import StateSpec

# Fewer parameters would not repay waking the threads.
_WORTH_THREADS = 256


class TableColumn(NamedTuple):
    """What a launch needs to know of one parameter."""

    device: torch.device
    variant: Variant
    size: int
    # The ranges of addresses of the weight and of its step count.
    spans: tuple[tuple[int, int], tuple[int, int]]
    # Identifies the storage behind each of its tensors but the gradient.
    storages: list[int]
    # The rows of the group's table that it has a tensor in.
    rows: list[int]
    # The rows that go through a flat copy, and that copy's strides.
    staged: list[int]
    strides: tuple[int, ...]


class _Launch:
    def __init__(
        self, kernel: Kernel, columns: dict[int, TableColumn], table: AddressTable
    ) -> None:
        self.kernel, self.indices = kernel, list(columns)
        self.staged = [
            (row, place, index, column.strides)
            for place, (index, column) in enumerate(columns.items())
            for row in column.staged
        ]
        rows = columns[self.indices[0]].rows
        self._whole = self._part = table
        self._picks = None
        if (len(rows), len(columns)) != table.shape:
            self._picks = np.arange(table.size).reshape(table.shape)[np.ix_(rows, self.indices)]
            self._part = np.empty(self._picks.shape, np.int64)

    def table(self) -> AddressTable:
        """Its own part of the group's table, as last scanned."""
        return self._part if self._picks is None else self._whole.take(self._picks, out=self._part)

    def copies_a_gradient(self) -> bool:
        return any(row == GRAD and self._whole[STEP, index] for row, _, index, _ in self.staged)

    def run(self, group: GroupTensors, settings: Sequence[Scalar], unscale: bool) -> None:
        table, copies = self.table(), []
        for row, place, index, strides in self.staged:
            if table[STEP, place]:
                tensor = group.streams(index)[row]
                flat = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
                table[row, place] = flat.data_ptr()
                copies.append((row, tensor, flat))
        self.kernel.launch(table, settings)
        for row, tensor, flat in copies:
            if row != GRAD or unscale:
                tensor.copy_(flat)


class PlainPlan:
    """Steps in torch's operations: a whole group, or what of it `FusedPlan` cannot launch."""

    def __init__(self, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> None:
        self.spec, self.unscale = spec, unscale
        self.made_for = type(self), spec, unscale, len(group.params)
        self._plain: Sequence[int] = range(len(group.params))
        # Those of them that have a gradient at this step.
        self._due: list[int] = []
        self._was_revised = False

    @property
    def has_prepared_state(self) -> bool:
        """Whether the last `check` may have changed what the state holds."""
        return self._was_revised or bool(self._due)

    @property
    def backends(self) -> set[str]:
        return {"plain torch"} if self._due else set()

    def can_be_captured(self, group: GroupTensors) -> bool:
        return True

    def check(self, group: GroupTensors) -> None:
        """Get ready for one step, and raise if it cannot be taken. No weight moves."""
        self._due = [index for index in self._plain if group.params[index].grad is not None]
        for index in self._due:
            self.spec.prepare(group, index)

    def check_through(self, group: GroupTensors, dtensors: DTensors) -> bool:
        """`check`, if the step needs no more than the addresses of these DTensors' shards."""
        return False

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        return clipping.grad_squares((group.params[index] for index in self._due), grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Scalar]) -> None:
        for index in self._due:
            column = group.streams(index)
            variant = self._variant(column, dtypes=())
            update_tensor(variant, column, settings, position=group.position(index))

    def _variant(self, column: Sequence[Tensor], dtypes: tuple[str, ...]) -> Variant:
        """Choose its kernel. Only narrow values need more than rounding to nearest."""
        how = self.spec.weight_update
        needs_it = any(map(layout.is_narrow, column[:1] if how in LOW_BITS else column[:STEP]))
        coded = bool(self.spec.slots) and column[SLOTS].itemsize == 1
        return Variant(
            self.spec.rule.name, dtypes, self.unscale, how if needs_it else "nearest", coded
        )


class FusedPlan(PlainPlan):
    """The launches for one group. It holds no tensor, so moving or dropping one frees it.

    A parameter keeps its place in a launch through the steps at which it has no gradient.
    """

    def __init__(self, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> None:
        super().__init__(spec, group, unscale=unscale)
        self._scan, self._active, self._plain = Scan(group), 0, []
        # None stands for a parameter that no kernel can walk.
        self._columns: dict[int, TableColumn | None] = {}
        self._launches: list[_Launch] = []

    @property
    def backends(self) -> set[str]:
        return super().backends | {launch.kernel.description for launch in self._launches}

    def can_be_captured(self, group: GroupTensors) -> bool:
        """Whether it needs no revision, which allocates and compiles as a capture may not."""
        ready = all(launch.kernel.can_be_captured() for launch in self._launches)
        return ready and self._scan.read(group) != CHANGED

    def check(self, group: GroupTensors) -> None:
        self._active = self._scan.read(group)
        self._was_revised = self._active == CHANGED
        if self._was_revised:
            self._revise(group)
        # The scan cannot see into these, so they are checked at every step.
        if self._plain or self._due:
            super().check(group)

    def check_through(self, group: GroupTensors, dtensors: DTensors) -> bool:
        launches = self._launches
        if not launches or self._plain or self._due or any(each.staged for each in launches):
            return False
        self._active = self._scan.read_through(group, dtensors)
        return self._active != CHANGED

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        for launch in self._launches:
            if launch.copies_a_gradient():
                params = (group.params[index] for index in launch.indices)
                yield from clipping.grad_squares(params, grad_scale)
            else:
                yield launch.kernel.grad_squares(launch.table(), grad_scale)
        yield from super().grad_squares(group, grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Scalar]) -> None:
        if self._active:
            for launch in self._launches:
                launch.run(group, settings, self.unscale)
        if self._due:
            super().run(group, settings)

    def _revise(self, group: GroupTensors) -> None:
        """Plan anew. If this raises, the plan is as it was, and the next step raises again."""
        scan, columns = self._scan, dict(self._columns)
        present = scan.fingerprints != IDLE
        for index in np.flatnonzero(present & (scan.fingerprints != scan.planned)).tolist():
            columns[index] = self._examine(group, index)
        # An idle parameter's memory may since have gone to another, so it is examined anew.
        for index in set.union(*_sharing_memory(columns)):
            if not present[index]:
                del columns[index]
        self._launches, self._plain = self._sort_into_launches(group, columns)

        scan.read(group)
        scan.planned[present] = scan.fingerprints[present]
        scan.planned[list(self._columns.keys() - columns.keys())] = IDLE
        scan.on_threads = _can_be_scanned_on_threads([c for c in columns.values() if c])
        self._columns, self._active = columns, int((scan.fingerprints > OPAQUE).sum())

    def _examine(self, group: GroupTensors, index: int) -> TableColumn | None:
        param = group.params[index]
        if not layout.has_address(param):
            return None
        self.spec.prepare(group, index)
        column = group.streams(index)
        if not (
            all(map(layout.is_stream, column)) and isinstance(group.state.get(param, {}), dict)
        ):
            return None
        strides = layout.dense_strides(param)
        variant = self._variant(column, tuple(map(layout.element_dtype, column[:STEP])))
        by_element = column[: variant.first_scales]
        return TableColumn(
            param.device,
            variant,
            layout.element_count(param),
            (layout.span(column[PARAM]), layout.span(column[STEP])),
            [t.untyped_storage()._cdata for row, t in enumerate(column) if row != GRAD],
            [row for row, t in enumerate(group.column(index)) if t is not None],
            [row for row, t in enumerate(by_element) if not layout.is_flat(t, strides)],
            strides,
        )

    def _sharing(self, columns: dict[int, TableColumn | None]) -> set[int]:
        """Find those that share memory or a count. They are updated in turn, as in torch's loop."""
        share_weights, share_counts = _sharing_memory(columns)
        if share_weights and self.spec.weight_update == "master":
            raise RuntimeError(
                "Parameters with master weights must not share memory: list each once"
            )
        return share_weights | share_counts

    def _sort_into_launches(
        self, group: GroupTensors, columns: dict[int, TableColumn | None]
    ) -> tuple[list[_Launch], list[int]]:
        """The launches, and the parameters that are left for plain torch."""
        launches, plain, in_turn = [], [], self._sharing(columns)
        batches: defaultdict[tuple[int, str, Variant], dict[int, TableColumn]] = defaultdict(dict)
        for index, column in sorted(columns.items()):
            if column is None:
                plain.append(index)
            else:
                turn = index if index in in_turn else -1
                batches[turn, str(column.device), column.variant][index] = column
        for (_, device, variant), batch in sorted(batches.items()):
            sizes = [column.size for column in batch.values()]
            positions = list(map(group.position, batch))
            if kernel := fused_kernel(torch.device(device), variant, sizes, positions):
                launches.append(_Launch(kernel, batch, self._scan.table))
            else:
                plain += batch
        return launches, sorted(plain)


def _sharing_memory(columns: dict[int, TableColumn | None]) -> list[set[int]]:
    """The parameters whose weights overlap another's, and those whose step counts do."""
    spans = {index: column.spans for index, column in columns.items() if column}
    return [
        set(compress(spans, layout.overlapping([pair[which] for pair in spans.values()])))
        for which in range(2)
    ]


def _can_be_scanned_on_threads(columns: list[TableColumn]) -> bool:
    """Whether it pays, and no storage is shared: asking a lazy clone its address may copy it."""
    storages = [storage for column in columns for storage in column.storages]
    # A step on a GPU would leave the threads spinning.
    on_the_cpu = all(column.device.type == "cpu" for column in columns)
    return len(columns) >= _WORTH_THREADS and on_the_cpu and len(set(storages)) == len(storages)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_replayable(spec: StateSpec, group: GroupTensors, settings: Sequence[Scalar]) -> None:
    """Raise unless a CUDA graph would replay the step rightly."""
    active = [param for param in group.params if param.grad is not None]
    counts = [group.counts.get(param, {}).get("step") for param in active]
    # A rule that only draws by its count needs no option, if that count is on the GPU anyway.
    needs_option = spec.rule.counts_steps or (
        spec.saves_count and any(isinstance(n, Tensor) and not n.is_cuda for n in counts)
    )
    for fault, remedy in (
        (needs_option and not spec.capturable, "pass capturable=True"),
        # A replay would make the state anew.
        (any(count is None for count in counts), "take an ordinary step first"),
        (
            any(isinstance(value, Tensor) and not value.is_cuda for value in settings),
            "put a tensor lr or beta on the GPU",
        ),
        (spec.offload or not all(p.is_cuda for p in active), "keep weights and state on the GPU"),
    ):
        if fault:
            raise RuntimeError(f"To capture step() in a CUDA graph, {remedy}")
