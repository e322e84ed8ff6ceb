"""No write to a weight is undone by what the optimizer keeps beside it."""

import pytest
import torch

from hwoptim import AdamW, Lion
from tests.optim.helpers import assert_same, parameter, twins

HALVES = [torch.bfloat16, torch.float16]
WRITES = {
    "in place": lambda param, values: param.detach().copy_(values),
    "through .data": lambda param, values: param.data.copy_(values),
    "a new .data": lambda param, values: setattr(param, "data", values.clone()),
}


def every_value(dtype, device="cpu"):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    # Triton's interpreter does not widen bf16's denormals exactly.
    tiny = (values.abs() < torch.finfo(torch.float32).smallest_normal) & (values != 0)
    return values[~values.isnan() & ~tiny]


def step_without_moving(optimizer):
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("how", ["master", "kahan"])
def test_any_value_that_is_written_stays(device, how, dtype):
    values = every_value(dtype, device)
    param = parameter(len(values), dtype=dtype, device=device)
    optimizer = AdamW([param], lr=0.01, weight_update=how, state_dtype=torch.float32)
    optimizer.step()
    param.data.copy_(values)
    for _ in range(2):
        step_without_moving(optimizer)
        assert_same(param.detach(), values)
    assert not any(state.isnan().any() for state in optimizer.state[param].values())


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("options", [{"weight_update": "master"}, {"offload": True}])
def test_a_written_weight_replaces_its_master_and_the_others_keep_their_low_bits(options, write):
    param = torch.ones(2, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = Lion([param], lr=2.0**-12, **options)
    optimizer.step()
    WRITES[write](param, torch.tensor([1, 7], dtype=torch.bfloat16))
    optimizer.step()
    assert optimizer.state[param]["master_param"].tolist() == [1 - 2.0**-11, 7 - 2.0**-12]


def test_an_offloaded_fp32_weight_is_followed_too():
    param = parameter(5)
    optimizer = Lion([param], offload=True)
    optimizer.step()
    param.data.fill_(3)
    step_without_moving(optimizer)
    assert param.tolist() == [3] * 5


def test_a_zeroed_weight_loses_its_remainder(device):
    param = torch.full((3,), 256, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    optimizer = Lion([param], lr=0.375, weight_update="kahan")
    optimizer.step()
    param.data[0] = 0
    step_without_moving(optimizer)
    assert param.tolist() == [0, 256, 256]
    assert optimizer.state[param]["compensation"].tolist() == [0, -0.375, -0.375]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_remainder_of_half_a_unit_is_kept_and_the_next_larger_one_is_not(device, dtype):
    unit = torch.finfo(dtype).eps
    param = torch.full((2,), 1 + unit, dtype=dtype, device=device)
    param.grad = torch.ones_like(param)
    optimizer = Lion([param], weight_update="kahan", state_dtype=torch.float32)
    step_without_moving(optimizer)
    rest = optimizer.state[param]["compensation"]
    rest.copy_(torch.tensor([unit / 2, unit / 2 * (1 + unit)]))
    optimizer.step()
    assert (param.tolist(), rest.tolist()) == ([1 + unit] * 2, [unit / 2, 0])


@pytest.mark.parametrize("how", ["master", "kahan"])
def test_a_weight_that_overflows_is_infinite_as_a_plain_one_is(device, how):
    ours = [torch.tensor([65504, -torch.inf], dtype=torch.float16, device=device)]
    ours[0].grad = -torch.ones_like(ours[0])
    theirs = twins(ours)
    for params, update in ((ours, how), (theirs, "nearest")):
        optimizer = Lion(params, lr=100, weight_update=update, state_dtype=torch.float32)
        optimizer.step()
        optimizer.step()
    assert ours[0].tolist() == theirs[0].tolist() == [torch.inf, -torch.inf]


def test_a_remainder_takes_the_range_of_a_model_that_was_cast():
    model = torch.nn.Linear(1, 1, bias=False).half()
    optimizer = Lion(model.parameters(), lr=2.0**20, weight_update="kahan")
    model.weight.grad = torch.zeros_like(model.weight)
    optimizer.step()
    model.bfloat16().weight.data.fill_(2.0**30)
    model.weight.grad.fill_(-1)
    optimizer.step()
    assert optimizer.state[model.weight]["compensation"].item() == 2.0**20
