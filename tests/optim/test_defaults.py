"""With no options, 16-bit weights train as fp32 ones do. The oracle is the same run in fp32."""

import pytest
import torch
from torch import nn

import hwoptim
from tests.optim.helpers import NEAREST, assert_same, parameter, take_steps, through_a_file, twins

NARROW = [torch.bfloat16, torch.float16]
# Each update is a small part of a bf16 weight's last place.
MAKERS = {
    "adamw": lambda params, **more: hwoptim.AdamW(params, lr=5e-5, **more),
    "adam": lambda params, **more: hwoptim.Adam(params, lr=5e-5, **more),
    "lion": lambda params, **more: hwoptim.Lion(params, lr=5e-5, **more),
    "sgd": lambda params, **more: hwoptim.SGD(params, lr=1e-2, momentum=0.9, **more),
    "muon": lambda params, **more: hwoptim.Muon(params, lr=4e-4, weight_decay=0, **more),
    "rowwise": lambda params, **more: hwoptim.RowwiseAdagrad(params, lr=3e-4, **more),
}


def fall_of_the_loss(make, dtype, **options):
    """Of a mean square whose gradients would underflow fp16's second moment."""
    draws = torch.Generator().manual_seed(0)
    start, target = (torch.randn(96, 96, generator=draws).bfloat16().float() for _ in range(2))
    weight = nn.Parameter(start.to(dtype, copy=True))
    optimizer = make([weight], **options)
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=dtype == torch.float16)
    for _ in range(150):
        scaler.scale((weight.float() - target).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return float((start - target).square().mean() - (weight.detach() - target).square().mean())


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", MAKERS)
def test_small_updates_add_up_as_in_fp32(name, dtype):
    wanted = fall_of_the_loss(MAKERS[name], torch.float32)
    assert fall_of_the_loss(MAKERS[name], dtype) == pytest.approx(wanted, rel=0.07)
    assert fall_of_the_loss(MAKERS[name], dtype, **NEAREST) < 0.6 * wanted


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *((torch.bfloat16, {"weight_update": how}) for how in (None, "nearest", "kahan", "master")),
        *((torch.float16, {"weight_update": how}) for how in (None, "master", "master24")),
        (torch.bfloat16, {"weight_update": "master24"}),
        (torch.bfloat16, {"amsgrad": True}),
        (torch.float32, {"state_dtype": torch.bfloat16}),
    ],
    ids=str,
)
def test_the_second_moment_follows_gradients_that_shrink_tenfold(dtype, options):
    weight = torch.zeros(2048, dtype=dtype)
    optimizer, wanted = hwoptim.AdamW([weight], **options), 0.0
    for size in [2**-10] * 1500 + [2**-10 / 10] * 1500:
        weight.grad = torch.full_like(weight, size)
        optimizer.step()
        wanted = 0.999 * wanted + 0.001 * size**2
    found = optimizer.state[weight]["exp_avg_sq"].double().mean()
    assert float(found) == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize("dtype", NARROW)
def test_nearest_with_a_state_dtype_is_torchs_and_a_checkpoint_says_so(dtype):
    ours = [parameter(4096, dtype=dtype)]
    theirs = twins(ours)
    first = hwoptim.AdamW(ours, eps=0.01, state_dtype=dtype, **NEAREST)
    reference = torch.optim.AdamW(theirs, eps=0.01, fused=True)
    take_steps(1, first, reference)
    resumed = hwoptim.AdamW(ours)
    resumed.load_state_dict(through_a_file(first))
    take_steps(2, resumed, reference)
    assert resumed.param_groups[0].items() >= (NEAREST | {"state_dtype": dtype}).items()
    # The two order their fp32 operations differently, which can tip a rounding.
    assert (ours[0] != theirs[0]).sum() <= 4


@pytest.mark.parametrize("make", [MAKERS["sgd"], MAKERS["muon"]], ids=["sgd", "muon"])
def test_a_count_is_saved_only_once_weights_are_rounded_by_it(make):
    model = nn.Linear(8, 8, bias=False)
    optimizer = make(model.parameters())
    take_steps(2, optimizer)
    assert list(optimizer.state[model.weight]) == ["momentum_buffer"]
    model.bfloat16()
    take_steps(2, optimizer)
    resumed = make(copies := twins([model.weight]))
    resumed.load_state_dict(through_a_file(optimizer))
    take_steps(20, optimizer, resumed)
    assert_same(copies, [model.weight])


@pytest.mark.parametrize("how", ["frozen", "fp32 gradients"])
def test_fp16_weights_leave_the_unscaling_outside_wherever_torch_can(how):
    half = nn.Parameter(torch.ones(2, dtype=torch.float16), requires_grad=how != "frozen")
    half.grad_dtype = torch.float32 if how != "frozen" else torch.float16
    assert not hwoptim.AdamW([half, parameter(2)])._step_supports_amp_scaling


def test_a_differentiable_step_passes_through_the_rounding():
    leaves = torch.randn(2, 50).bfloat16().requires_grad_()
    param = leaves[0].clone()
    param.grad = leaves[1].clone()
    hwoptim.SGD([param], lr=0.25, differentiable=True).step()
    (found,) = torch.autograd.grad(param.sum(), leaves)
    assert found.tolist() == [[1] * 50, [-0.25] * 50]


def test_an_optimizer_that_is_built_anew_at_each_step_draws_other_numbers():
    weight = torch.ones(4096, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    for _ in range(200):
        (optimizer := hwoptim.SGD([weight], lr=5e-4)).step()
    assert float(weight.float().mean()) == pytest.approx(0.9, abs=0.002)
    assert float(weight.float().std()) < 0.025
    resumed = hwoptim.SGD(copies := twins([weight]))
    resumed.load_state_dict(through_a_file(optimizer))
    take_steps(2, optimizer, resumed)
    assert_same(copies, [weight])


def test_the_same_start_gives_the_same_run():
    weight, outcomes = parameter(4096, dtype=torch.bfloat16), []
    start = weight.detach().clone()
    for _ in range(2):
        weight.data.copy_(start)
        hwoptim.AdamW([weight]).step()
        outcomes.append(weight.detach().clone())
    assert_same(*outcomes)
