"""Update rules as published, in float64. They share no code with what they check.

An element-wise rule has `step(w, g, slots, number, **options)`, with its class's options. That
returns the weight and then each slot after update `number`, counted from 1, and writes to nothing.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor


def exact_step(
    rule: str,
    weight: Tensor,
    grad: Tensor,
    slots: Sequence[Tensor],
    number: int,
    *,
    maximize: bool = False,
    **options: Any,
) -> list[Tensor]:
    """An element-wise rule's step, for tensors of any dtype."""
    w, g, *wide = (tensor.to(torch.float64) for tensor in (weight, grad, *slots))
    step = import_module(f"hwoptim.reference.{rule}").step
    return list(step(w, -g if maximize else g, wide, number, **options))
