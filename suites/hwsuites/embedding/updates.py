"""Our two forms and torch's sparse Adagrad, each bound to a table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import hwoptim
from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, in_a_graph
from hwbench.store.schema import Axes
from hwoptim.rowwise.backends import prepare
from hwoptim.rowwise.update import RowUpdate
from hwsuites.embedding.table import COUNTER_HALFLIFE, Table

Options = dict[str, Any]


@dataclass(frozen=True)
class Update:
    run: Callable[[], object]
    state: Tensor
    # The rule that its makers document, which it is judged by.
    rule: Literal["in order", "summed", "element-wise"]
    details: Axes = field(default_factory=dict)


def in_order(case: Case, table: Table, options: Options) -> Update:
    if options["weight_decay"]:
        options = options | {"counter": table.counter, "counter_halflife": COUNTER_HALFLIFE}
    tensors = table.weight, table.state, table.indices, table.grad
    run = partial(hwoptim.rowwise_adagrad_, *tensors, **options, **_speed_options(case))
    return Update(run, table.state, "in order", {"backend": _backend(table, options, False)})


def summed(case: Case, table: Table, options: Options) -> Update:
    param = table.sparse_parameter()
    optimizer = hwoptim.RowwiseAdagrad([param], **options, **_speed_options(case))
    optimizer.state[param]["sum"] = table.state
    return Update(
        optimizer.step, table.state, "summed", {"backend": _backend(table, options, True)}
    )


def torch_sparse(case: Case, table: Table, options: Options) -> Update:
    if options["weight_decay"]:
        raise NotImplementedError("torch's Adagrad has no weight decay for sparse gradients")
    if table.weight.dtype != torch.float32:
        raise NotImplementedError("torch keeps its accumulators in the table's dtype")
    if in_a_graph(case.axes):
        raise NotImplementedError("it waits for the device, so it cannot be captured")
    param = table.sparse_parameter()
    optimizer = torch.optim.Adagrad([param], **options, initial_accumulator_value=0.02)

    def run() -> None:
        # This is torch's default, but torch warns unless it has been set explicitly.
        with torch.sparse.check_sparse_tensor_invariants(enable=False):
            optimizer.step()

    return Update(run, optimizer.state[param]["sum"], "element-wise", {"backend": "torch"})


def _speed_options(case: Case) -> Options:
    accelerator = accelerator_of(case.device)
    # As the peers round.
    options: Options = {"weight_update": "nearest"}
    if not accelerator.is_host:
        # A GPU still checks the indices. Waiting for the outcome would be timed with the update.
        options["check_indices"] = False
    if case["prefetch"] != "default":
        if not accelerator.has_software_prefetch:
            raise NotImplementedError("software prefetch is for CPUs")
        options["prefetch"] = int(case["prefetch"])
    return options


def _backend(table: Table, options: Options, sums_duplicates: bool) -> str:
    update = RowUpdate(
        table.weight,
        table.state,
        table.indices,
        table.grad,
        prefetch=0,
        sums_duplicates=sums_duplicates,
        **options,
    )
    return prepare(update).backend
