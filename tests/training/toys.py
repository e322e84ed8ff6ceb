"""Workloads of a few numbers, in which a fault can be planted."""

from dataclasses import replace

import torch
from torch import nn

from hwsuites.convergence import Workload
from hwsuites.convergence.recipes import Configuration
from hwsuites.convergence.task import Task


def configuration(recipe="fp32", impl="hwoptim", **changes):
    return replace(Configuration("adamw", impl, recipe, "strict", 1e-8, 1e-2, 0), **changes)


def task(model, loss, rows, steps=20, device="cpu"):
    sizes = {"batch_size": 4, "steps": steps, "lr": 1e-2}
    return Task(Workload(model=model, loss=loss, train=[rows], held_out=[rows], **sizes), device, 0)


def linear(weights):
    """Builds a model of one layer, named "layer", with one output and these weights."""

    def build():
        layer = nn.Linear(len(weights), 1, bias=False)
        layer.weight.data = torch.tensor([weights], dtype=torch.float32)
        model = nn.Sequential()
        model.add_module("layer", layer)
        return model

    return build


def mean_output(model, x):
    return model(x).mean()


def regression():
    x = torch.randn(600, 6)
    y = x @ torch.randn(6, 1) + 0.5 * torch.randn(600, 1)
    return Workload(
        model=lambda: nn.Sequential(nn.Linear(6, 40), nn.Dropout(0.1), nn.Linear(40, 1)),
        loss=lambda model, x, y: (model(x) - y).square().mean(),
        train=[x[100:], y[100:]],
        held_out=[x[:100], y[:100]],
        batch_size=48,
        steps=20,
        lr=1e-2,
    )


class Experts(nn.Module):
    """A convolution and a stack of experts, whose shapes do not tell which is which."""

    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(5, 6, 6) / 6)
        self.convolution, self.output = nn.Conv1d(5, 4, 6), nn.Linear(4, 1)

    def forward(self, x):
        return self.output(self.convolution((x @ self.experts).transpose(0, 1))[..., 0])


def with_a_vector_loss():
    return replace(regression(), loss=lambda model, x, y: model(x) - y)


def with_a_built_model():
    return replace(regression(), model=nn.Linear(6, 1))


def not_a_workload():
    return nn.Linear(6, 1)


class UsersAdamW(torch.optim.AdamW):
    pass


class Doubling(torch.optim.AdamW):
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("doubled", torch.ones_like(param)).mul_(2)
