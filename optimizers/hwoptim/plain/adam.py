"""The Adam rule in torch operations: AdamW's, on a gradient that the decay has joined."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hwoptim.plain import adamw
from hwoptim.plain.elements import Update


def update(
    w: Tensor,
    g: Tensor,
    slots: Sequence[Tensor],
    step: Any,
    *,
    l2_decay: Any,
    decoupled_decay: Any,
    **shared: Any,
) -> Update:
    if isinstance(l2_decay, Tensor) or l2_decay:
        g = g + l2_decay * w
    return adamw.update(
        w,
        g,
        slots,
        step,
        weight_decay=decoupled_decay,
        huggingface=False,
        correct_bias=True,
        **shared,
    )
