"""Lion in float64. Source: Chen et al. 2023, arXiv:2302.06675, algorithm 2."""

from torch import Tensor


def step(
    w: Tensor,
    g: Tensor,
    slots: list[Tensor],
    _number: int,
    *,
    lr: float = 1e-4,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
) -> list[Tensor]:
    (beta1, beta2), (m,) = betas, slots
    c = beta1 * m + (1 - beta1) * g
    direction = (c > 0).double() - (c < 0).double()
    return [w - lr * (direction + weight_decay * w), beta2 * m + (1 - beta2) * g]
