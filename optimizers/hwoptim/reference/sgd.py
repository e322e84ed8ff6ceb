"""SGD in float64. Source: the algorithm in the documentation of `torch.optim.SGD`."""

from torch import Tensor


def step(
    w: Tensor,
    g: Tensor,
    slots: list[Tensor],
    number: int,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> list[Tensor]:
    g = g + weight_decay * w
    if momentum == 0:
        return [w - lr * g]
    b = g if number == 1 else momentum * slots[0] + (1 - dampening) * g
    return [w - lr * (g + momentum * b if nesterov else b), b]
