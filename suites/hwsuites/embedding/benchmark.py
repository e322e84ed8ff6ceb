"""The row-wise Adagrad benchmark's declaration."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hwbench.planning.protocol import Case, Refined, Timed, benchmark
from hwbench.store.schema import Axes, AxisValue
from hwsuites import ITEMSIZES, Deferred
from hwsuites.embedding.report import METRICS

if TYPE_CHECKING:
    from hwsuites import controls
    from hwsuites.embedding import cases
else:
    controls = Deferred("hwsuites.controls")
    cases = Deferred("hwsuites.embedding.cases")

OURS = ("hwoptim", "hwoptim-in-order")
PEERS = ("fbgemm", "fbgemm-loop", "torch-sparse", "fbgemm-kernel")
# With the order in which each is handed its rows.
PROBES = {"random-rows": "random", "sorted-rows": "sorted"}
_IMPLS = [*OURS, *PEERS, *PROBES]
# The memory that one takes beside the table and its gradient, in tables. FBGEMM has a table of its
# own and a forward result while it is set up. torch has an accumulator per element and temporaries.
_MORE_TABLES = {"fbgemm": 2, "fbgemm-loop": 2, "torch-sparse": 6}
_BYTES_PER_INDEX = 100


def fbgemm_generates_code(axes: Mapping[str, AxisValue]) -> bool:
    """Its generated code is for fp32, and ignores weight decay. Other cases take its plain loop."""
    return axes["dtype"] == "fp32" and axes["decay"] == "off"


def _valid(axes: Axes) -> bool:
    if axes["impl"] == "fbgemm-loop" and not fbgemm_generates_code(axes):
        return False
    if axes["impl"] == "fbgemm-kernel" and axes["dtype"] != "fp32":
        return False
    return axes["prefetch"] == "default" or axes["impl"] in OURS


def _memory(case: Case) -> int:
    tables = 2 + _MORE_TABLES.get(case["impl"], 0)
    return int(
        case["rows"] * (tables * case["width"] * ITEMSIZES[case["dtype"]] + _BYTES_PER_INDEX)
    )


@Refined(
    trial=lambda case: None if case["impl"] in PROBES else cases.on_small_table(case),
    compared=("impl", "prefetch"),
    ratios={
        "random_rows": {"impl": "random-rows", "prefetch": "default"},
        "sorted_rows": {"impl": "sorted-rows", "prefetch": "default"},
        "loop_speedup": {"impl": "fbgemm-loop", "prefetch": "default"},
        "kernel_speedup": {"impl": "fbgemm-kernel", "prefetch": "default"},
        "prefetch_speedup": {"prefetch": "default"},
    },
    valid=_valid,
    if_omitted={"impl": [impl for impl in _IMPLS if impl != "fbgemm-kernel"]},
    control=lambda case: controls.row_control(*cases.shared_table(case).operands),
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
        "impl": _IMPLS,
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
    return (cases.timed_probe if case["impl"] in PROBES else cases.timed_update)(case)
