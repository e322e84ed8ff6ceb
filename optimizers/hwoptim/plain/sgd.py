"""The SGD rule in torch operations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hwoptim.plain.elements import Update


def update(
    w: Tensor,
    g: Tensor,
    slots: Sequence[Tensor],
    step: Any,
    *,
    lr: Any,
    momentum: Any,
    dampening: Any,
    weight_decay: Any,
    nesterov: bool,
) -> Update:
    if isinstance(weight_decay, Tensor) or weight_decay:
        g = g + weight_decay * w
    if not slots:
        return Update(1.0, lr, g, [])
    # This is 0 at the first step and 1 later. Unlike a test of `step`, it needs no wait for a GPU.
    later = step.clamp(max=2) - 1 if isinstance(step, Tensor) else min(step, 2) - 1
    b = momentum * slots[0] + (1 - later * dampening) * g
    return Update(1.0, lr, g + momentum * b if nesterov else b, [b])
