"""Train in fp32 with Adam's bias correction computed in several ways."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

import hwoptim
from hwbench.planning.protocol import Case, Untimed
from hwsuites.convergence.cases import task_of
from hwsuites.convergence.history import train
from hwsuites.convergence.recipes import USUAL_EPS, Configuration
from hwsuites.convergence.task import Task
from hwsuites.convergence.trainer import Trainer

_BETA1 = 0.9
_PROBED_WEIGHTS = 1024


class CorrectedAdam(hwoptim.AdamW):
    """The kernel corrects nothing here. Each step's corrections are folded into `lr` and `eps`.

    "float" holds the betas in fp32 throughout. "float-correction-only" does so in 1 - beta^t,
    while the moments decay by the exact betas.
    """

    def __init__(self, params: Any, lr: float, beta2: float, correction: str) -> None:
        betas = _BETA1, beta2
        if correction == "float":
            betas = float(np.float32(_BETA1)), float(np.float32(beta2))
        super().__init__(params, lr, betas, weight_decay=0, mode="huggingface", correct_bias=False)
        self._in_float, self._steps = correction.startswith("float"), 0

    def step(self, closure: Any = None) -> Any:
        self._steps += 1
        (group,) = self.param_groups
        first, second = (self._correction(beta) for beta in group["betas"])
        lr = group["lr"]
        group.update(lr=lr * math.sqrt(second) / first, eps=USUAL_EPS * math.sqrt(second))
        super().step(closure)
        group["lr"] = lr

    def _correction(self, beta: float) -> float:
        if not self._in_float:
            return 1 - beta**self._steps
        return float(np.float32(1) - np.float32(float(np.float32(beta)) ** self._steps))


def step_change(beta2: float, correction: str, steps: int) -> float:
    """The largest relative change of a step in float64, when both get the same gradients."""
    generator = torch.Generator().manual_seed(0)
    weights = [torch.zeros(_PROBED_WEIGHTS, dtype=torch.float64) for _ in range(2)]
    optimizers = [
        CorrectedAdam([weight], 1.0, beta2, kind)
        for weight, kind in zip(weights, (correction, "double"), strict=True)
    ]
    changes = []
    for _ in range(steps):
        grad = torch.randn(_PROBED_WEIGHTS, dtype=torch.float64, generator=generator)
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.zero_().grad = grad
            optimizer.step()
        changes.append(float((weights[0] - weights[1]).norm() / weights[1].norm()))
    return max(changes)


def _trained(case: Case, task: Task, correction: str) -> tuple[Tensor, float]:
    """How far each weight went, and the final loss."""
    plain = Configuration("adamw", "hwoptim", "fp32", "strict", USUAL_EPS, case["lr"], case["seed"])
    trainer = Trainer(task, plain)
    params = list(trainer.params.values())
    start = parameters_to_vector(params).detach().double()
    if correction == "double-nudged":
        # The yardstick: what any rounding error grows to.
        for param in params:
            param.data.nextafter_(torch.full_like(param.data, math.inf))
    trainer.optimizer = CorrectedAdam(params, case["lr"], case["beta2"], correction)
    loss = train(trainer).final_loss
    return parameters_to_vector(params).detach().double() - start, loss


def study(case: Case) -> Untimed:
    task = task_of(case)

    def check() -> dict[str, float]:
        exact_way, exact_loss = case.shared("double", lambda: _trained(case, task, "double"))
        way, loss = _trained(case, task, case["correction"])
        return {
            "step_change": step_change(case["beta2"], case["correction"], task.steps),
            "weight_change": float((way - exact_way).norm() / exact_way.norm()),
            "loss_change": loss - exact_loss,
            "final_loss": loss,
        }

    return Untimed(check=check, details={"data_digest": task.digest})
