"""The values of the `impl` axis. To add one, write what builds it and give it a row."""

from collections.abc import Sequence
from functools import partial

from hwsuites import ITEMSIZES
from hwsuites.optimizer import builders, requirements
from hwsuites.optimizer.implementations import Implementation

_STATE_AS_WEIGHTS = [(dtype, dtype) for dtype in ITEMSIZES]


def _ours(weight_update: str) -> Implementation:
    build = partial(builders.ours, weight_update=weight_update)
    return Implementation(
        build, peer=False, widens=True, weight_update=weight_update, capturable=True
    )


def _one_at_a_time(sizes: Sequence[int]) -> int:
    """A loop holds the last tensor's temporary while it builds the next in two steps."""
    return 3 * max(sizes)


def all_at_once(sizes: Sequence[int]) -> int:
    return max(sum(sizes), _one_at_a_time(sizes))


_torch_adamw = partial(
    Implementation, optimizers=["adamw"], dtypes=_STATE_AS_WEIGHTS, capturable=True
)

# A speed-up is over the first peer here that was timed.
IMPLEMENTATIONS = {
    "hwoptim": _ours("nearest"),
    "hwoptim-stochastic": _ours("stochastic"),
    "hwoptim-kahan": _ours("kahan"),
    "hwoptim-master": _ours("master"),
    "torch-fused": _torch_adamw(partial(builders.torch_adamw, fused=True), widens=True),
    "torch-foreach": _torch_adamw(partial(builders.torch_adamw, foreach=True), temporary=sum),
    "torch-forloop": _torch_adamw(
        partial(builders.torch_adamw, foreach=False), temporary=_one_at_a_time
    ),
    "deepspeed": Implementation(
        builders.deepspeed,
        require=requirements.deepspeed,
        dtypes=[(dtype, state) for dtype in ("fp32", "fp16", "bf16") for state in (dtype, "fp32")],
        widens=True,
    ),
    "torch-compile": Implementation(
        builders.compiled,
        require=requirements.inductor,
        widens=True,
        temporary=lambda sizes: 6 * max(sizes),
    ),
    "optimi": Implementation(
        builders.optimi,
        require=lambda _: requirements.package("optimi", "torch-optimi"),
        dtypes=_STATE_AS_WEIGHTS,
        rules={"adamw": "debiased adamw"},
        temporary=all_at_once,
    ),
    "lion-pytorch": Implementation(
        builders.lion_pytorch,
        optimizers=["lion"],
        require=lambda _: requirements.package("lion_pytorch", "lion-pytorch"),
        dtypes=_STATE_AS_WEIGHTS,
        temporary=all_at_once,
    ),
}
