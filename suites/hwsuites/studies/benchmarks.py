"""The declarations of the studies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hwbench.planning.protocol import Case, Refined, Timed, Untimed, benchmark
from hwbench.store.schema import Axes, AxisValue
from hwsuites import ITEMSIZES, Deferred
from hwsuites.convergence.axes import LR_SHARES, PARSERS, with_numeric_lr
from hwsuites.convergence.costs import least_seconds, run_memory, step_seconds
from hwsuites.gemm.generations import GENERATIONS, NO_GPU, parse_gpu
from hwsuites.optimizer.shapes import sizes_of
from hwsuites.studies.report import (
    CORRECTION_METRICS,
    MATRIX_METRICS,
    SHARDING_METRICS,
    TRAINING_METRICS,
)

if TYPE_CHECKING:
    from hwsuites.studies import bias_correction as corrections
    from hwsuites.studies import newton_schulz as iteration
    from hwsuites.studies import sharding
else:
    corrections = Deferred("hwsuites.studies.bias_correction")
    iteration = Deferred("hwsuites.studies.newton_schulz")
    sharding = Deferred("hwsuites.studies.sharding")

# The dtypes that torch has each mode for.
_MODES = {
    "strict": ("fp32", "fp16", "bf16"),
    "tf32": ("fp32",),
    "reduced": ("fp16", "bf16"),
    "16-bit-accumulation": ("fp16",),
}
_ARITHMETIC: dict[str, Sequence[AxisValue]] = {
    "gpu": [NO_GPU, *GENERATIONS],
    "dtype": _MODES["strict"],
    "mode": list(_MODES),
}
_IF_OMITTED = {"dtype": ("fp32", "fp16", "bf16")}
# Each rank is a Python with torch in it.
_RANKS_BYTES = 1 << 30


def _valid(axes: Axes) -> bool:
    dtype, mode, gpu = (str(axes[name]) for name in ("dtype", "mode", "gpu"))
    inputs = "tf32" if mode == "tf32" else dtype
    return dtype in _MODES[mode] and (gpu == NO_GPU or inputs in GENERATIONS[gpu].blocks)


@Refined(
    compared=("dtype", "mode"),
    if_omitted=_IF_OMITTED,
    unstated={"gpu": NO_GPU},
    ratios={"speedup": {"dtype": "fp32", "mode": "strict"}},
    valid=_valid,
    trial=lambda case: iteration.set_switches(case),
    call_seconds=lambda case: iteration.predicted_seconds(case),
    parsers={"gpu": parse_gpu},
    cache=["warm"],
)
@benchmark(
    axes={"width": [64, 256, 768, 2048], **_ARITHMETIC},
    defaults={"gpu": NO_GPU},
    metrics=MATRIX_METRICS,
    # The block that gives the gradient, with its activations.
    memory=lambda case: 800 * case["width"] ** 2,
    method_version=2,
)
def newton_schulz(case: Case) -> Timed | Untimed:
    """Muon's iteration on a real gradient: its error, how orthogonal it gets, and its speed."""
    return iteration.one_matrix(case)


@Refined(
    compared=("dtype", "mode", "gpu"),
    if_omitted=_IF_OMITTED,
    unstated={"gpu": NO_GPU},
    valid=_valid,
    trial=lambda case: iteration.set_switches(case),
    least_seconds=lambda case: 3.0,
    parsers=PARSERS | {"gpu": parse_gpu},
    resolved=with_numeric_lr,
    cache=["warm"],
)
@benchmark(
    axes={
        "workload": ["gru", "transformer"],
        "size": ["brief", "small", "large"],
        "steps": ["usual"],
        "lr": ["usual", "tenth"],
        "seed": [0, 1, 2],
        **_ARITHMETIC,
    },
    defaults={"size": "small", "steps": "usual", "lr": "usual", "gpu": NO_GPU},
    metrics=TRAINING_METRICS,
)
def newton_schulz_training(case: Case) -> Untimed:
    """An fp32 model's loss under Muon, beside that of the same run with float64 products."""
    return iteration.training(case)


@Refined(
    trial=lambda case: sharding.require_support(case),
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
    metrics=SHARDING_METRICS,
    peers=["torch-fused"],
    # The weights, the gradients, and two moments for each `impl`.
    memory=lambda case: _RANKS_BYTES + 8 * ITEMSIZES[case["dtype"]] * sum(sizes_of(case)),
)
def sharded_step(case: Case) -> Timed:
    """AdamW on the DTensors of two Gloo ranks, beside the same step on their local tensors."""
    return sharding.sharded_step(case)


@Refined(
    compared=("correction",),
    call_seconds=step_seconds,
    least_seconds=least_seconds,
    parsers=PARSERS,
    resolved=with_numeric_lr,
    cache=["warm"],
)
@benchmark(
    axes={
        "workload": ["gru", "transformer"],
        "size": ["small", "large"],
        "steps": ["usual"],
        "lr": list(LR_SHARES),
        "beta2": [0.999, 0.9999],
        "seed": [0, 1, 2],
        "correction": ["float", "float-correction-only", "double-nudged"],
    },
    defaults={"size": "small", "steps": "usual"},
    metrics=CORRECTION_METRICS,
    memory=run_memory,
)
def bias_correction(case: Case) -> Untimed:
    """How far Adam's 1 - beta^t in float moves the step, the weights and the loss from double's."""
    return corrections.study(case)
