"""A workload of your own: a small classifier, trained in each precision and judged against fp32.

Run it from the root of the clone:

    hwbench run convergence --workload examples.workload:make --select optimizer=adamw
"""

import torch
from torch import Tensor, nn

from hwsuites.convergence import Workload


def model() -> nn.Module:
    """Build it in fp32 on the CPU. hwbench seeds it, casts it and moves it for each run."""
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the mean loss of a batch. `x` arrives in the dtype of the weights."""
    return nn.functional.cross_entropy(model(x), y)


def make() -> Workload:
    """Describe the task: to tell whether the first two inputs have the same sign."""
    x = torch.randn(5000, 8)
    y = (x[:, 0] * x[:, 1] > 0).long()
    return Workload(
        model=model,
        loss=loss,
        # Tensors with a row for each example. A Dataset or a DataLoader will do as well.
        train=[x[1000:], y[1000:]],
        # Precisions are judged by their final loss on these examples.
        held_out=[x[:1000], y[:1000]],
        batch_size=64,
        # Every recipe trains on three seeds at two rates, so keep the run short at first.
        steps=200,
        # A rate at which fp32 trains well. The second rate is a tenth of it.
        lr=1e-2,
    )
