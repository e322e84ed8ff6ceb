"""Set up one implementation, or one probe, on the group's table."""

from dataclasses import replace

import torch

from hwbench.planning.protocol import Case, RefinedTimed, Timed
from hwsuites.embedding import fbgemm, updates
from hwsuites.embedding.accuracy import judge_update
from hwsuites.embedding.probe import bind_probe
from hwsuites.embedding.updates import DISTRIBUTION, Table

_BINDERS = {
    "hwoptim": updates.summed,
    "hwoptim-in-order": updates.in_order,
    "fbgemm": fbgemm.operator,
    "fbgemm-loop": fbgemm.operator,
    "torch-sparse": updates.torch_sparse,
}
_TRAINING = {"lr": 0.05, "eps": 1e-5, "weight_decay": 1e-7}
# At the training settings, eps and decay change a weight by less than a rounding error, so a check
# could not tell if they were ignored. A small table is also checked at these.
_EXAGGERATED = {"lr": 0.05, "eps": 0.1, "weight_decay": 0.5}
_SMALL_TABLE_ROWS = 250


def try_small_table(case: Case) -> None:
    if bind := _BINDERS.get(case["impl"]):
        bind(case, Table(case, _SMALL_TABLE_ROWS), _TRAINING | _without_decay(case))


def _without_decay(case: Case) -> dict[str, float]:
    return {"weight_decay": 0.0} if case["decay"] == "off" else {}


def timed_update(case: Case) -> Timed:
    bind = _BINDERS[case["impl"]]
    without = _without_decay(case)
    # First, so that a case that cannot run here leaves before the large table is filled.
    small = Table(case, _SMALL_TABLE_ROWS)
    exaggerated = bind(case, small, _EXAGGERATED | without)
    table = shared_table(case)
    update = bind(case, table, _TRAINING | without)

    def check() -> dict[str, float]:
        judge_update(exaggerated, small, _EXAGGERATED | without)
        return {
            "rel_error": judge_update(update, table, _TRAINING | without),
            "state_bytes_per_param": update.state.nbytes / table.weight.numel(),
        }

    return RefinedTimed(
        run=update.run,
        check=check,
        check_replay=lambda replay: judge_update(
            replace(update, run=replay), table, _TRAINING | without
        ),
        bytes_moved=table.bytes_moved,
        counts={"lookups": table.rows},
        details={
            **update.details,
            "rule": update.rule,
            "distribution": DISTRIBUTION,
            "distinct_rows": table.distinct,
        },
    )


def timed_probe(case: Case) -> Timed:
    table, order = shared_table(case), case["impl"].removesuffix("-rows")
    run = bind_probe(table, presorted=order == "sorted", reads_counter=case["decay"] == "on")

    def check() -> None:
        # Threads may race on a repeated row, which only a probe can afford.
        once = table.sample_repeats == 1
        judged = once | (table.sample_repeats == 0)

        def words() -> list[torch.Tensor]:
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


def shared_table(case: Case) -> Table:
    return case.shared("table", lambda: Table(case, case["rows"]))
