"""The declarations of the training benchmarks."""

from collections.abc import Mapping

from hwbench.planning.protocol import Case, Timed, Untimed, benchmark
from hwbench.planning.refinements import refined
from hwbench.store.schema import Axes, Metric
from hwbench.topics.bias_correction import METRICS as CORRECTION_METRICS
from hwbench.topics.training.metrics import RUN_METRICS
from hwoptim.rules import RULES
from hwsuites import ITEMSIZES
from hwsuites.convergence.axes import LR_SHARES, PARSERS, is_a_run, size_of, with_numeric_lr
from hwsuites.convergence.recipes import MODES, RECIPES, RECIPES_IF_OMITTED, TORCH_FLAGS, USUAL_EPS
from hwsuites.convergence.sizes import SIZES

_SEEDS = [0, 1, 2]
_SIZES = ["small", "large"]
# Rough, for --dry-run.
_SECONDS_PER_STEP = {"small": 0.012, "large": 0.04}


def _memory(case: Case) -> int:
    size = size_of(dict(case.axes))
    weights = RECIPES[str(case.axes.get("recipe", "fp32"))].weights
    return int(size.memory_bytes * max(1, ITEMSIZES[weights] / 4)) if size else 0


def _step_seconds(case: Case) -> float:
    """Only a large workload is ever too slow. The fp32 baseline runs beside every recipe."""
    from hwsuites.gemm.pilot import largest_square

    size = size_of(dict(case.axes))
    if size is None or case["size"] == "small":
        return 0.0
    dtypes = {"fp32", RECIPES[str(case.axes.get("recipe", "fp32"))].products}
    rates = (largest_square("NT", dtype, "strict", case.device)[1] for dtype in dtypes)
    return size.flops / min(rates)


def _run_seconds(axes: Axes) -> float:
    size = size_of(axes)
    usual = size.steps if size else 0
    return _SECONDS_PER_STEP[str(axes["size"])] * (
        usual if axes["steps"] == "usual" else int(axes["steps"])
    )


def _from_timing(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    value = {name: metric.value or 0.0 for name, metric in metrics.items()}
    seconds = value["steps_to_target"] * value["median_ms"] / 1e3
    peak = value["resident_bytes"] + value["peak_extra_bytes"]
    return {
        "seconds_to_target": Metric(seconds, "s", "lower"),
        "peak_memory_bytes": Metric(peak, "B", "lower"),
    }


@refined(
    compared=("recipe", "impl", "mode", "eps"),
    ratios={
        "speedup": {"recipe": "fp32", "impl": "hwoptim", "mode": "strict", "eps": USUAL_EPS},
        "mode_speedup": {"mode": "strict"},
    },
    if_omitted={"optimizer": ("adamw", "lion", "rowwise-adagrad"), "recipe": RECIPES_IF_OMITTED},
    valid=is_a_run,
    call_seconds=_step_seconds,
    least_seconds=_run_seconds,
    host_clock=True,
    parsers=PARSERS,
    resolved=with_numeric_lr,
    derived=_from_timing,
    cache=["warm"],
)
@benchmark(
    axes={
        "workload": list(SIZES),
        "size": _SIZES,
        "steps": ["usual"],
        "optimizer": list(RULES),
        "lr": list(LR_SHARES),
        "seed": _SEEDS,
        "recipe": list(RECIPES),
        "impl": ["hwoptim", *TORCH_FLAGS],
        "mode": MODES,
        "eps": [USUAL_EPS],
    },
    defaults={"size": "small", "steps": "usual", "mode": "strict", "eps": USUAL_EPS},
    metrics=RUN_METRICS,
    peers=list(TORCH_FLAGS),
    memory=_memory,
)
def convergence(case: Case) -> Timed | Untimed:
    """One training run on real data, judged against fp32, and the speed of its step."""
    from hwsuites.convergence.cases import training_run

    return training_run(case)


@refined(
    compared=("correction",),
    call_seconds=_step_seconds,
    least_seconds=_run_seconds,
    parsers=PARSERS,
    resolved=with_numeric_lr,
    cache=["warm"],
)
@benchmark(
    axes={
        "workload": ["gru", "transformer"],
        "size": _SIZES,
        "steps": ["usual"],
        "lr": list(LR_SHARES),
        "beta2": [0.999, 0.9999],
        "seed": _SEEDS,
        "correction": ["float", "float-correction-only", "double-nudged"],
    },
    defaults={"size": "small", "steps": "usual"},
    metrics=CORRECTION_METRICS,
    memory=_memory,
)
def bias_correction(case: Case) -> Untimed:
    """How far Adam's 1 - beta^t in float moves the step, the weights and the loss from double's."""
    from hwsuites.convergence.bias_correction import study

    return study(case)
