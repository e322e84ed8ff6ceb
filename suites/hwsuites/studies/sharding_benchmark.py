"""The sharded step's declaration."""

from hwbench.planning.protocol import Case, Refined, Timed, benchmark
from hwsuites import ITEMSIZES
from hwsuites.optimizer.shapes import sizes_of
from hwsuites.studies.sharding_report import METRICS

# Each rank is a Python with torch in it.
_RANKS_BYTES = 1 << 30


def _trial(case: Case) -> None:
    from hwsuites.studies.sharding import require_support

    require_support(case)


@Refined(
    trial=_trial,
    host_bound=True,
    ratios={"slowdown": {"impl": "hwoptim-local"}},
    # After a flush the worker's own threads spin, and would take the ranks' cores.
    cache=["warm"],
)
@benchmark(
    axes={
        "shapes": ["gpt2", "resnet50", "many-small"],
        "dtype": ["fp32", "bf16"],
        "impl": ["hwoptim-local", "hwoptim", "torch-fused"],
    },
    metrics=METRICS,
    peers=["torch-fused"],
    # The weights, the gradients, and two moments for each `impl`.
    memory=lambda case: _RANKS_BYTES + 8 * ITEMSIZES[case["dtype"]] * sum(sizes_of(case["shapes"])),
)
def sharded_step(case: Case) -> Timed:
    """AdamW on the DTensors of two Gloo ranks, beside the same step on their local tensors."""
    from hwsuites.studies.sharding import sharded_step

    return sharded_step(case)
