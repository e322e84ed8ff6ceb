"""The declarations of the training benchmarks."""

from collections.abc import Mapping, Sequence
from functools import partial

from hwbench.planning.protocol import Case, Refined, Timed, Untimed, benchmark
from hwbench.store.schema import Axes, AxisValue, Metric
from hwoptim.rules import ELEMENTWISE, RULES
from hwsuites.convergence import costs
from hwsuites.convergence.axes import (
    LR_SHARES,
    NETWORKS,
    PARSERS,
    SIZES,
    is_a_run,
    may_emulate,
    rate,
    size_of,
    with_numeric_lr,
)
from hwsuites.convergence.recipes import (
    FP8_MODES,
    MODES,
    RECIPES,
    RECIPES_IF_OMITTED,
    RELEASING,
    TORCH_FLAGS,
    USUAL_EPS,
    Configuration,
)
from hwsuites.convergence.report.metrics import RUN_METRICS, SCREENING_METRICS, STEP_METRICS
from hwsuites.gemm.generations import GENERATIONS, NO_GPU, parse_gpu
from hwsuites.peers import EIGHT_BIT_PEERS

_PEERS = [*TORCH_FLAGS, *EIGHT_BIT_PEERS]
_IF_OMITTED = {"recipe": RECIPES_IF_OMITTED, "impl": ("hwoptim", *TORCH_FLAGS)}
_SEEDS = [0, 1, 2]
_BASELINE: Axes = {"recipe": "fp32", "impl": "hwoptim", "mode": "strict"}
_RUN_AXES: dict[str, Sequence[AxisValue]] = {
    "workload": list(SIZES),
    "size": ["small", "large", "brief"],
    "steps": ["usual"],
    "optimizer": list(RULES),
    "lr": list(LR_SHARES),
    "seed": _SEEDS,
    "recipe": list(RECIPES),
    "impl": ["hwoptim", *_PEERS, RELEASING],
    "mode": MODES,
    "eps": [USUAL_EPS],
}
_RUN_DEFAULTS: Axes = {"size": "small", "steps": "usual", "mode": "strict", "eps": USUAL_EPS}
# GPT-2's own. In bf16 a far lower rate would move no weight.
_WIDE_LR = 6e-4


def _try(case: Case, configuration: Configuration | None = None, *, emulates: bool = False) -> None:
    from hwsuites.convergence.cases import require_support

    require_support(configuration or Configuration.of(case.axes), case.device, emulates=emulates)


def _peak_memory(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    peak = sum(metrics[name].value or 0.0 for name in ("resident_bytes", "peak_extra_bytes"))
    return {"peak_memory_bytes": Metric(peak, "B", "lower")}


def _from_timing(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    steps, ms = (metrics[name].value or 0.0 for name in ("steps_to_target", "median_ms"))
    return {"seconds_to_target": Metric(steps * ms / 1e3, "s", "lower")} | _peak_memory(metrics)


@Refined(
    compared=("recipe", "impl", "mode", "eps", "gpu"),
    unstated={"gpu": NO_GPU},
    ratios={
        "speedup": _BASELINE | {"eps": USUAL_EPS},
        "mode_speedup": {"mode": "strict"},
    },
    if_omitted={"optimizer": ("adamw", "lion", "rowwise-adagrad"), **_IF_OMITTED},
    valid=is_a_run,
    trial=lambda case: _try(case, emulates=may_emulate(case.axes)),
    kept_memory=costs.kept_memory,
    run_seconds=costs.run_seconds,
    call_limit=costs.call_limit,
    builds_on=("screening", "convergence"),
    overlaps=lambda axes: axes["size"] == "brief" and size_of(axes) is not None,
    call_seconds=costs.step_seconds,
    least_seconds=costs.least_seconds,
    host_clock=True,
    any_threads=True,
    parsers=PARSERS | {"gpu": parse_gpu},
    resolved=with_numeric_lr,
    derived=_from_timing,
    cache=["warm"],
)
@benchmark(
    axes=_RUN_AXES | {"mode": [*MODES, *FP8_MODES], "gpu": [NO_GPU, *GENERATIONS]},
    defaults=_RUN_DEFAULTS | {"gpu": NO_GPU},
    metrics=RUN_METRICS,
    peers=_PEERS,
    memory=costs.run_memory,
)
def convergence(case: Case) -> Timed | Untimed:
    """One training run on real data, judged against fp32, and the speed of its step."""
    from hwsuites.convergence.cases import training_run

    return training_run(case)


@Refined(
    compared=("recipe", "impl", "mode", "eps"),
    ratios={"speedup": _BASELINE | {"eps": USUAL_EPS}, "mode_speedup": {"mode": "strict"}},
    if_omitted=_IF_OMITTED,
    valid=is_a_run,
    trial=_try,
    call_seconds=costs.step_seconds,
    call_limit=costs.call_limit,
    run_seconds=partial(costs.run_seconds, steps=0),
    outlasts_budget=True,
    host_clock=True,
    any_threads=True,
    parsers=PARSERS,
    resolved=with_numeric_lr,
    derived=_peak_memory,
    cache=["cold"],
)
@benchmark(
    axes=_RUN_AXES,
    defaults=_RUN_DEFAULTS | {"optimizer": "adamw", "lr": "usual", "seed": 0},
    metrics=SCREENING_METRICS,
    peers=_PEERS,
    memory=costs.screening_memory,
)
def screening(case: Case) -> Timed | Untimed:
    """A few steps of a workload in each recipe: its speed, its memory and fp16's headroom."""
    from hwsuites.convergence.screening import screen

    return screen(case)


def _stepping(axes: Mapping[str, AxisValue]) -> Configuration:
    lr = rate(_WIDE_LR, "usual", axes["optimizer"])
    return Configuration.of({**axes, "eps": USUAL_EPS, "lr": lr, "seed": 0})


@Refined(
    compared=("recipe", "impl", "mode"),
    ratios={"speedup": _BASELINE, "mode_speedup": {"mode": "strict"}},
    if_omitted=_IF_OMITTED | {"network": ("gpt2-block", "gpt2-small", "gpt2-medium")},
    valid=lambda axes: _stepping(axes).exists and not _stepping(axes).parts.base,
    trial=lambda case: _try(case, _stepping(case.axes)),
    kept_memory=costs.network_state,
    call_seconds=costs.network_seconds,
    host_clock=True,
    any_threads=True,
    derived=_peak_memory,
    # A step is far larger than any cache, and a warm sample would run it twice.
    cache=["cold"],
)
@benchmark(
    axes={
        "network": list(NETWORKS),
        "optimizer": [*ELEMENTWISE, "muon"],
        "recipe": list(RECIPES),
        "impl": ["hwoptim", *_PEERS, RELEASING],
        "mode": MODES,
    },
    defaults={"optimizer": "adamw", "mode": "strict"},
    metrics=STEP_METRICS,
    peers=_PEERS,
    memory=costs.network_memory,
    method_version=2,
)
def training_step(case: Case) -> Timed:
    """A forward pass, a backward pass and an update of GPT-2's blocks, in each recipe."""
    from hwsuites.convergence.wide_step import wide_step

    return wide_step(case, _stepping(case.axes))
