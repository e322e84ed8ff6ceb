"""The offload benchmark's declaration."""

from hwbench.planning.protocol import Case, Refined, Timed, benchmark
from hwoptim.rules import ELEMENTWISE
from hwsuites.optimizer.report import OFFLOAD_METRICS
from hwsuites.optimizer.shapes import sizes_of

# Weights and gradients, and for the step on the device a master copy and two moments.
_DEVICE_BYTES_PER_PARAM = 2 + 2 + 12


def _require_a_gpu(case: Case) -> None:
    from hwbench.accelerators import accelerator_of

    if accelerator_of(case.device).is_host:
        raise NotImplementedError("a model on the CPU has nothing to offload")


@Refined(
    trial=_require_a_gpu,
    if_omitted={"optimizer": ("adamw", "lion")},
    ratios={"speedup": {"impl": "step-then-copy"}},
    host_clock=True,
)
@benchmark(
    axes={
        "optimizer": list(ELEMENTWISE),
        "shapes": ["gpt2", "bert-base", "resnet50", "many-small"],
        "dtype": ["fp16", "bf16"],
        "impl": ["pipelined", "step-then-copy", "on-device"],
    },
    metrics=OFFLOAD_METRICS,
    memory=lambda case: _DEVICE_BYTES_PER_PARAM * sum(sizes_of(case["shapes"])),
)
def offload(case: Case) -> Timed:
    """From gradients on a GPU to new weights there, with fp32 master weights and state."""
    from hwsuites.optimizer.offload import scheduled_step

    _require_a_gpu(case)
    return scheduled_step(case)
