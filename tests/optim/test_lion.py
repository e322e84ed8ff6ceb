"""Lion on every back end, against float64 and against the published rule worked by hand."""

import pytest
import torch

from hwoptim import Lion
from hwoptim.reference import exact_step
from tests.optim.helpers import DTYPES, NEAREST, assert_same, parameter, twins

SENSITIVE = {"lr": 0.05, "betas": (0.6, 0.9), "weight_decay": 2.0}


def test_two_steps_worked_by_hand(device):
    # The second direction is the sign of 0.5 * 0.4 + 0.5 * g: it needs beta1, and the old moment.
    param = torch.ones(2, dtype=torch.float64, device=device)
    settings = {"lr": 0.1, "betas": (0.5, 0.8), "weight_decay": 2}
    optimizer, exact = Lion([param], **settings), [param.clone(), 0 * param]
    for grad in ([2.0, 2.0], [-0.39, -0.41]):
        param.grad = param.new_tensor(grad)
        optimizer.step()
        exact = exact_step("lion", exact[0], param.grad, exact[1:], 1, **settings)
    for weight, mean in (exact, (param, optimizer.state[param]["exp_avg"])):
        assert weight.tolist() == pytest.approx([0.7 * 0.8 - 0.1, 0.7 * 0.8 + 0.1], rel=1e-14)
        assert mean.tolist() == pytest.approx([0.32 - 0.078, 0.32 - 0.082], rel=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("grad", "weight"),
    [(0.0, 1), (-0.0, 1), (torch.nan, 1), (-torch.nan, 1), (torch.inf, 0.75), (-1e-3, 1.25)],
)
def test_zero_and_nan_move_nothing_in_the_body_and_in_the_tail(device, dtype, grad, weight):
    params = [torch.ones(n, dtype=dtype, device=device) for n in (1, 7, 8, 9, 64, 65, 1025)]
    for param in params:
        param.grad = torch.full_like(param, grad)
    optimizer = Lion(params, lr=0.25, state_dtype=dtype, **NEAREST)
    optimizer.step()
    assert torch.cat(params).unique().tolist() == [weight]
    means = torch.cat([state["exp_avg"] for state in optimizer.state.values()])
    assert_same(means, means[:1].expand_as(means))
    assert means[0].isnan() == params[0].grad.isnan()


def test_a_checkpoint_of_another_lion_loads():
    ours = [parameter(5)]
    copies, mean = twins(ours), torch.randn(5)
    optimizer = Lion(ours, maximize=True)
    optimizer.load_state_dict(
        {"state": {0: {"exp_avg": mean.clone()}}, "param_groups": [SENSITIVE | {"params": [0]}]}
    )
    optimizer.step()
    exact = exact_step(
        "lion", copies[0].detach(), copies[0].grad, [mean], 1, maximize=True, **SENSITIVE
    )
    torch.testing.assert_close(ours[0].detach(), exact[0].float())


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1.5)}, {"betas": (0.9,)}, {"weight_decay": torch.nan}]
)
def test_bad_hyperparameters_are_refused(options):
    with pytest.raises(ValueError, match="Invalid"):
        Lion([parameter(1)], **options)
