"""The Lion rule in torch operations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hwoptim.plain.elements import Update


def update(
    _w: Tensor,
    g: Tensor,
    slots: Sequence[Tensor],
    _step: Any,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
) -> Update:
    (m,) = slots
    direction = (beta1 * m + (1 - beta1) * g).sign()
    return Update(1 - lr * weight_decay, lr, direction, [beta2 * m + (1 - beta2) * g])
