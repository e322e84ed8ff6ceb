"""What a step must be like for a CUDA graph to replay it rightly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hwoptim.kernels import GroupTensors, Scalar
from hwoptim.state import StateSpec


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def require_replayable(spec: StateSpec, group: GroupTensors, settings: Sequence[Scalar]) -> None:
    active = [param for param in group.params if param.grad is not None]
    counts = [group.counts.get(param, {}).get("step") for param in active]
    # A rule that only draws by its count needs no option, if that count is on the GPU anyway.
    needs_option = spec.rule.counts_steps or (
        spec.saves_count and any(isinstance(own, Tensor) and not own.is_cuda for own in counts)
    )
    for fault, remedy in (
        (needs_option and not spec.capturable, "pass capturable=True"),
        # A replay would make the state anew.
        (any(own is None for own in counts), "take an ordinary step first"),
        (
            any(isinstance(value, Tensor) and not value.is_cuda for value in settings),
            "put a tensor lr or beta on the GPU",
        ),
        (spec.offload or not all(p.is_cuda for p in active), "keep weights and state on the GPU"),
    ):
        if fault:
            raise RuntimeError(f"To capture step() in a CUDA graph, {remedy}")
