"""Set up one implementation, or one probe, on the group's table, and check what it does."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, RefinedTimed, Timed
from hwbench.store.schema import Axes
from hwbench.timing.clocks import least_seconds
from hwoptim.reference import rowwise_adagrad_step
from hwsuites.embedding import fbgemm, updates
from hwsuites.embedding.benchmark import PROBES
from hwsuites.embedding.updates import COUNTER_HALFLIFE, DISTRIBUTION, Table, Update
from hwsuites.floats import require_close, roundoff
from hwsuites.rule_settings import Options
from hwsuites.triton_probes import tried

_BINDERS = {
    "hwoptim": updates.summed,
    "hwoptim-in-order": updates.in_order,
    "fbgemm": fbgemm.operator,
    "fbgemm-loop": fbgemm.operator,
    "fbgemm-kernel": fbgemm.bare_kernel,
    "torch-sparse": updates.torch_sparse,
}
_TRAINING = {"lr": 0.05, "eps": 1e-5, "weight_decay": 1e-7}
# At the training settings, eps and decay change a weight by less than a rounding error, so a check
# could not tell if they were ignored. A small table is also checked at these.
_EXAGGERATED = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.5}
_SMALL_TABLE_ROWS = 250
# What fp32 arithmetic may cost, relative to a row's largest weight and to an accumulator.
_ARITHMETIC = 1e-5
_PREFETCH_DISTANCES = (4, 8, 16, 32)


def shared_table(case: Case) -> Table:
    return case.shared("table", lambda: Table(case, case["rows"]))


def _bound(case: Case, table: Table, options: Options) -> Update:
    if case["decay"] == "off":
        options = options | {"weight_decay": 0.0}
    return _BINDERS[case["impl"]](case, table, options)


def on_small_table(case: Case) -> Update:
    return _bound(case, Table(case, _SMALL_TABLE_ROWS), _EXAGGERATED)


def timed_update(case: Case) -> Timed:
    # First, so that a case that cannot run here leaves before the large table is filled.
    exaggerated = on_small_table(case)
    table = shared_table(case)
    update = _bound(case, table, _TRAINING)

    def check() -> dict[str, float]:
        _judge(exaggerated)
        state_bytes = update.state.nbytes / table.weight.numel()
        return {"rel_error": _judge(update), "state_bytes_per_param": state_bytes}

    facts: Axes = {
        "rule": update.rule,
        "distribution": DISTRIBUTION,
        "distinct_rows": table.distinct,
    }
    return RefinedTimed(
        run=update.run,
        check=check,
        check_replay=lambda replay: _judge(replace(update, run=replay)),
        bytes_moved=table.bytes_moved,
        counts={"lookups": table.rows},
        details={**update.details, **facts},
    )


def _judge(update: Update) -> float:
    """Return the error over the update's norm, or raise AssertionError if it is not rounding."""
    table, options = update.table, update.options

    def sampled() -> list[Tensor]:
        return [tensor[table.sample].cpu().double() for tensor in (table.weight, update.state)]

    table.reset_sample()
    old, old_state = sampled()
    update.run()
    found, found_state = sampled()
    wanted, wanted_state = _exact(update, old, old_state)
    found_state, wanted_state = (s.view(len(old), -1) for s in (found_state, wanted_state))

    # An update in order rounds a row once more for each repeat of its index. With weight decay,
    # that rounding reaches the accumulator too. Any other adds the repeats up first.
    touched, repeats = table.sample_repeats > 0, (table.sample_repeats - 1).clamp(min=0)
    again, additions = (repeats, 0 * repeats) if update.rule == "in order" else (0, repeats)
    sum_error, square_error = _summing_errors(update, additions)
    unit = roundoff(table.weight.dtype)
    share = touched * (_ARITHMETIC + unit * (1 + 2 * again))
    scale = torch.maximum(old.abs(), wanted.abs()).amax(1)
    step_error = options["lr"] * sum_error / wanted_state.sqrt()
    require_close("weights", found, wanted, (share * scale)[:, None] + step_error)
    carried_by_decay = 2 * unit * again if options["weight_decay"] else 0
    state_share = touched * (_ARITHMETIC + carried_by_decay)
    state_bound = state_share[:, None] * wanted_state + square_error
    require_close("accumulators", found_state, wanted_state, state_bound)
    return float((found - wanted).norm() / (wanted - old).norm())


def _per_row(table: Table, entries: Tensor) -> Tensor:
    totals = torch.zeros(len(table.sample), table.width, dtype=torch.float64)
    return totals.index_add_(0, table.sample_indices, entries.double())


def _summing_errors(update: Update, additions: Tensor) -> tuple[Tensor, Tensor]:
    """Bound what adding up a row's entries in fp32 may cost their sum, and the accumulator.

    The error follows the size of the entries, so it can be large beside a sum that cancels.
    """
    table, share = update.table, additions.sqrt()[:, None] * roundoff(torch.float32)
    sum_error = share * _per_row(table, table.sample_grad.abs())
    square_error = sum_error * (2 * _per_row(table, table.sample_grad).abs() + sum_error)
    if update.rule == "element-wise":
        return sum_error, square_error
    return sum_error, square_error.mean(1, keepdim=True)


def _exact(update: Update, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Step the sampled rows by the update's own rule, in float64."""
    table, options = update.table, update.options
    indices, grad = table.sample_indices, table.sample_grad.double()
    if update.rule == "element-wise":
        total = _per_row(table, grad)
        state = state + total * total
        return weight - options["lr"] * total / (state.sqrt() + options["eps"]), state
    if update.rule == "summed":
        return rowwise_adagrad_step(weight, state, indices, grad, **options, sum_duplicates=True)
    counter = table.counter[table.sample]
    return rowwise_adagrad_step(
        weight, state, indices, grad, **options, counter=counter, counter_halflife=COUNTER_HALFLIFE
    )


def timed_probe(case: Case) -> Timed:
    """Time the ceiling: an update's memory accesses, on its buffers, without arithmetic or sorting.

    For each index the probe reads the gradient's row, and rewrites the table's row and the
    accumulator. It flips only lowest bits, so the values stay fit for the other cases.
    """
    table, order = shared_table(case), PROBES[case["impl"]]
    run = bind_probe(table, presorted=order == "sorted", reads_counter=case["decay"] == "on")

    def check() -> None:
        # Threads may race on a repeated row, which only a probe can afford.
        once = table.sample_repeats == 1
        judged = once | (table.sample_repeats == 0)

        def words() -> list[Tensor]:
            tensors = table.weight, table.state[:, None]
            return [tensor[table.sample].cpu().view(torch.int32) for tensor in tensors]

        weight, state = words()
        run()
        weight[table.sample_indices] ^= table.sample_grad.view(torch.int32) & 1
        state[once] ^= 1
        for found, wanted in zip(words(), (weight, state), strict=True):
            if not torch.equal(found[judged], wanted[judged]):
                raise AssertionError("the probe did not touch exactly the rows that were named")

    return Timed(
        run=run,
        check=check,
        bytes_moved=table.bytes_moved,
        counts={"lookups": table.rows},
        details={"row_order": order},
    )


def bind_probe(table: Table, *, presorted: bool, reads_counter: bool) -> Callable[[], None]:
    rows, positions = table.indices.sort(stable=True) if presorted else (table.indices, None)
    weight, grad, state = (t.view(torch.int32) for t in (table.weight, table.grad, table.state))
    counter = table.counter.view(torch.int64) if reads_counter else None
    tensors = weight, state, grad, counter, rows, positions
    if accelerator_of(weight.device).probe_backend == "triton":
        return tried(weight.device, "hwsuites.embedding.probe_cuda", tensors)

    from hwsuites.embedding import probe_cpu

    candidates = [probe_cpu.bind(tensors, distance) for distance in _PREFETCH_DISTANCES]
    best = least_seconds(candidates, rounds=2)
    return candidates[best.index(min(best))]
