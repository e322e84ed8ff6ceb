"""AdamW in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class AdamWState(NamedTuple):
    param: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None


def adamw_step(
    state: AdamWState,
    grad: Tensor,
    step: int,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    maximize: bool = False,
    mode: str = "pytorch",
    correct_bias: bool = True,
) -> AdamWState:
    """Return the state after update number `step`, counted from 1. The inputs are only read.

    AMSGrad applies when the state has a `max_exp_avg_sq`.
    Sources: Loshchilov and Hutter 2019, arXiv:1711.05101; the two modes are `adam_mode` 0 and 1
    of ONNX Runtime's AdamWOptimizer.
    """
    beta1, beta2 = betas
    w = state.param.detach().double()
    g = -grad.double() if maximize else grad.double()
    m = beta1 * state.exp_avg.double() + (1 - beta1) * g
    v = beta2 * state.exp_avg_sq.double() + (1 - beta2) * g * g
    v_max = None
    if state.max_exp_avg_sq is not None:
        v_max = torch.maximum(state.max_exp_avg_sq.double(), v)
    root = (v if v_max is None else v_max).sqrt()
    c1 = 1 - beta1**step if correct_bias else 1.0
    c2 = 1 - beta2**step if correct_bias else 1.0

    if mode == "pytorch":
        w = w - w * lr * weight_decay
        w = w - lr * m / (c1 * (root / math.sqrt(c2) + eps))
    else:
        w = w - (lr * math.sqrt(c2) / c1) * m / (root + eps)
        w = w - lr * weight_decay * w
    return AdamWState(w, m, v, v_max)
