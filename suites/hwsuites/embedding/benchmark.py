"""The row-wise Adagrad benchmark's declaration."""

from hwbench.planning.protocol import Case, Control, Refined, Timed, benchmark
from hwbench.store.schema import Axes
from hwsuites import ITEMSIZES
from hwsuites.embedding.implementations import (
    MORE_TABLES,
    OURS,
    PEERS,
    PROBES,
    fbgemm_generates_code,
)
from hwsuites.embedding.report import METRICS

_BYTES_PER_INDEX = 100


def _valid(axes: Axes) -> bool:
    if axes["impl"] == "fbgemm-loop" and not fbgemm_generates_code(axes):
        return False
    return axes["prefetch"] == "default" or axes["impl"] in OURS


def _memory(case: Case) -> int:
    tables = 2 + MORE_TABLES.get(case["impl"], 0)
    return int(
        case["rows"] * (tables * case["width"] * ITEMSIZES[case["dtype"]] + _BYTES_PER_INDEX)
    )


def _control(case: Case) -> Control:
    from hwsuites.controls.traffic import row_control
    from hwsuites.embedding.cases import shared_table

    table = shared_table(case)
    return row_control(table.weight, table.state, table.indices, table.grad)


def _trial(case: Case) -> None:
    from hwsuites.embedding.cases import try_small_table

    try_small_table(case)


@Refined(
    trial=_trial,
    compared=("impl", "prefetch"),
    ratios={
        "random_rows": {"impl": "random-rows", "prefetch": "default"},
        "sorted_rows": {"impl": "sorted-rows", "prefetch": "default"},
        "loop_speedup": {"impl": "fbgemm-loop", "prefetch": "default"},
        "prefetch_speedup": {"prefetch": "default"},
    },
    valid=_valid,
    control=_control,
    graphs=True,
)
@benchmark(
    axes={
        "rows": [1_500_000, 250_000, 4096],
        "width": [16, 24, 32, 72, 128],
        "dtype": ["fp32", "fp16", "bf16"],
        "index_dtype": ["int64", "int32"],
        "indices": ["uniform", "zipf"],
        "decay": ["off", "on"],
        "impl": [*OURS, *PEERS, *PROBES],
        "prefetch": ["default", "0", "4", "8", "16", "32", "64"],
    },
    defaults={
        "rows": 1_500_000,
        "index_dtype": "int64",
        "indices": "uniform",
        "decay": "off",
        "prefetch": "default",
    },
    metrics=METRICS,
    peers=PEERS,
    memory=_memory,
)
def rowwise_adagrad(case: Case) -> Timed:
    """One sparse Adagrad update of an embedding table, with as many indices as it has rows."""
    from hwsuites.embedding.cases import timed_probe, timed_update

    return (timed_probe if case["impl"] in PROBES else timed_update)(case)
