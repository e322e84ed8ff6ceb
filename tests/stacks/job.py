"""The small job that every training stack is given, with one batch that overflows."""

import pytest
import torch

import hwoptim

STEPS, OVERFLOWING_STEP, SAVED_AFTER = 6, 1, 3
CLIP = 0.05
# With so large an eps the size of a gradient shows in the weights, and so does its clipping.
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.5}
# Ours, and the oracle.
CLASSES = hwoptim.AdamW, torch.optim.AdamW


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))


def batches(*, overflow):
    inputs = torch.randn(STEPS, 2, 4, generator=torch.Generator().manual_seed(1))
    sizes = torch.ones(STEPS, 2)
    # The loss stays finite in fp32, and its gradient does not once it is scaled.
    sizes[OVERFLOWING_STEP] = 1e37 if overflow else 1
    return [{"inputs": x, "size": size} for x, size in zip(inputs, sizes, strict=True)]


def loss_of(model, inputs, size):
    weight = next(model.parameters())
    return (model(inputs.to(weight.dtype)).float().square().mean(-1) * size).mean()


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0)


def outcome(model, optimizer):
    state = optimizer.state_dict()
    return {
        "weights": [param.detach().clone() for param in model.parameters()],
        "state": state["state"],
        "lr": state["param_groups"][0]["lr"],
    }


def assert_alike(found, wanted, *, steps):
    torch.testing.assert_close(found, wanted)
    assert found["lr"] == pytest.approx(wanted["lr"])
    assert {int(state["step"]) for state in found["state"].values()} == {steps}
    # The first moment is a mean of clipped gradients, and the job's own are far larger.
    means = [state["exp_avg"] for state in found["state"].values()]
    assert 0 < torch.nn.utils.get_total_norm(means) < CLIP
