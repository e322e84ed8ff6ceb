"""Muon over a whole model: it steps the hidden matrices, and AdamW the rest.

`snippet.py` prints the same for a user.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

import hwoptim

Group = dict[str, Any]


class Together(torch.optim.Optimizer):
    """Several optimizers, as one for a schedule and a loss scaler."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def has_3d_weights(model: nn.Module) -> bool:
    """Or of more dimensions: convolutions, or stacks of experts."""
    return any(param.ndim > 2 for param in model.parameters())


def muon_for(model: nn.Module, groups: list[Group], options: Group, *, stock: bool) -> Any:
    """The last matrix is taken for the output layer."""
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden = set([p for p in model.parameters() if p.ndim > 1 and p not in tables][:-1])
    matrices, rest = (
        [own | {"params": [p for p in own["params"] if (p in hidden) == wanted]} for own in groups]
        for wanted in (True, False)
    )
    if stock:
        if any(param.ndim > 2 for param in hidden):
            raise NotImplementedError("torch's Muon takes no convolutions or stacks of experts")
        shared = {name: options[name] for name in ("lr", "weight_decay")}
        return Together(torch.optim.Muon(matrices, **options), torch.optim.AdamW(rest, **shared))
    if has_3d_weights(model):
        kernels = {module.weight for module in model.modules() if isinstance(module, _ConvNd)}
        matrices = [
            own | {"params": [p for p in own["params"] if (p in kernels) != flag], "stacked": flag}
            for own in matrices
            for flag in (True, False)
        ]
    return hwoptim.Muon([*matrices, *(own | {"use_muon": False} for own in rest)], **options)
