"""Muon's contract. Its passes are SGD's kernels, whose own contract covers each format's bits."""

import copy
import inspect
import random

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import hwoptim
from hwoptim.base import backends_used
from hwoptim.muon import plan
from hwoptim.plain.rounding import join
from hwoptim.reference import exact_step, orthogonalised
from tests.optim.helpers import (
    assert_same,
    assert_states_close,
    copy_gradients,
    new_gradients,
    parameter,
    take_steps,
    through_a_file,
    twins,
)

OPTIONS = {"lr": 0.1, "weight_decay": 2.0, "momentum": 0.6}
# Two that make a batch, a tall one, a convolution, a single row and an empty one.
SHAPES = [(6, 20), (6, 20), (24, 5), (4, 3, 2, 2), (1, 7), (0, 3)]


def model(shapes=SHAPES, **where):
    return [parameter(*shape, **where) for shape in shapes]


def distance(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nesterov": False, "maximize": True, "adjust_lr_fn": "match_rms_adamw"},
        {"momentum": 0, "adjust_lr_fn": "spectral_unclamped", "eps": 100.0},
        {"ns_steps": 2, "ns_coefficients": (1.875, -1.25, 0.375), "adjust_lr_fn": "original"},
    ],
    ids=str,
)
def test_it_steps_as_float64_does_through_singular_values(backend, device, changes):
    params = model(device=device)
    optimizer = hwoptim.Muon(params, ns_dtype=torch.float32, **OPTIONS | changes)
    exact = [[param.detach().double(), torch.zeros_like(param)] for param in params]
    for number in (1, 2):
        new_gradients(params)
        optimizer.step()
        for param, own in zip(params[:-1], exact, strict=False):
            own[:] = exact_step("muon", own[0], param.grad, own[1:], number, **OPTIONS | changes)
            found = [param.detach(), optimizer.state[param]["momentum_buffer"]]
            torch.testing.assert_close(found, own, check_dtype=False, rtol=0, atol=5e-6)
    names = {"portable": "numba (python-threads)", "cuda": "triton", "plain": "plain torch"}
    (used,) = backends_used(optimizer)
    assert used.startswith(names.get(backend, backend))


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_fp16_products_take_gradients_outside_fp16s_range(size):
    weight = torch.zeros(8, 30)
    weight.grad = size * torch.randn(8, 30)
    hwoptim.Muon([weight], lr=1, ns_dtype=torch.float16).step()
    assert distance(-weight, orthogonalised(weight.grad)) < 0.01


@pytest.mark.parametrize(
    ("features", "wanted"),
    [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16)],
)
def test_the_default_is_bf16_only_on_a_cpu_that_multiplies_it(monkeypatch, features, wanted):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    auto = model([(8, 30)])
    named = twins(auto)
    hwoptim.Muon(auto).step()
    hwoptim.Muon(named, ns_dtype=wanted).step()
    assert_same(auto, named)


def test_it_follows_torchs_and_their_checkpoints_load_in_both_directions():
    ours = model(SHAPES[:3])
    theirs = twins(ours)
    optimizers = hwoptim.Muon(ours, **OPTIONS), torch.optim.Muon(theirs, **OPTIONS)
    for _ in range(2):
        take_steps(2, *optimizers)
        # A few roundings of bf16 in updates of about 0.03.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.006)
        assert_states_close(*optimizers)
        first, second = map(through_a_file, optimizers)
        assert first["param_groups"] == second["param_groups"]
        optimizers = hwoptim.Muon(ours), torch.optim.Muon(theirs)
        optimizers[0].load_state_dict(second)
        optimizers[1].load_state_dict(first)


def test_it_is_torchs_class_with_torchs_arguments_and_defaults():
    assert issubclass(hwoptim.Muon, torch.optim.Muon)
    own, torchs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(kind).parameters.values()]
        for kind in (hwoptim.Muon, torch.optim.Muon)
    )
    assert own[: len(torchs)] == torchs


def test_a_group_without_muon_steps_as_torchs_adamw_and_all_are_clipped_together(device):
    ours = model([(6, 20), (9,), (5, 5)], device=device)
    theirs = twins(ours)
    adam = {"lr": 0.01, "weight_decay": 0.5}
    groups = [{"params": ours[:1]}, {"params": ours[1:], "use_muon": False, **adam}]
    optimizer = hwoptim.Muon(groups, max_grad_norm=2, ns_dtype=torch.float32)
    others = hwoptim.Muon(theirs[:1], ns_dtype=torch.float32), torch.optim.AdamW(theirs[1:], **adam)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for factor in (torch.inf, 1, torch.inf, 0.01, 1):
        grads = [factor * torch.randn_like(param) for param in ours]
        optimizer.zero_grad()
        scaler.scale(sum((p * g).sum() for p, g in zip(ours, grads, strict=True))).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            for param, grad in zip(theirs, grads, strict=True):
                param.grad = grad
            clip_grad_norm_(theirs, 2)
            for other in others:
                other.step()
    torch.testing.assert_close(ours, theirs)
    wanted = [others[0].state[theirs[0]], *(others[1].state[param] for param in theirs[1:])]
    torch.testing.assert_close([optimizer.state[p] for p in ours], wanted, check_device=False)


def test_matrices_that_take_turns_in_batches_step_as_each_does_alone(device, monkeypatch):
    for name in ("_BATCH_ON_A_CPU", "_BATCH_ELSEWHERE"):
        monkeypatch.setattr(plan, name, 3 * 6 * 20)
    together, draws = model([(6, 20)] * 5, device=device), random.Random(0)
    alone = twins(together)
    lists = together, *([param] for param in alone)
    optimizers = [hwoptim.Muon(params, **OPTIONS, ns_dtype=torch.float32) for params in lists]
    for count in (2, 5, 0, 3):
        new_gradients(together)
        for param in draws.sample(together, count):
            param.grad = None
        copy_gradients(together, alone)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone)


def test_one_shape_costs_fifteen_products_however_many_matrices_have_it():
    optimizer = hwoptim.Muon(model([(6, 20)] * 50))
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert sum(event.name in ("aten::bmm", "aten::baddbmm") for event in profile.events()) == 15


def test_any_layout_steps_as_its_contiguous_copy_and_nothing_else_is_written(device):
    base = torch.randn(12, 30, device=device)
    untouched = base[:, 20:].clone()
    params = [
        base[:, :20],
        torch.randn(20, 6, device=device).T,
        torch.randn(6, 3, 2, 2, device=device).to(memory_format=torch.channels_last),
        torch.randn(3, 6, 4, device=device).transpose(0, 1),
        torch.randn(6, 20, device=device),
    ]
    new_gradients(params)
    params[-1].grad = torch.randn(20, 6, device=device).T
    copies = twins(params)
    for own in (params, copies):
        hwoptim.Muon(own, **OPTIONS, ns_dtype=torch.float32).step()
    torch.testing.assert_close(params, copies)
    assert_same([base[:, 20:], *(p.grad for p in params)], [untouched, *(c.grad for c in copies)])


def test_8_bit_momentum_follows_fp32s_in_any_layout(device):
    params = [
        parameter(64, 70, device=device),
        torch.randn(4, 16, 70, device=device).transpose(0, 1),
    ]
    params.append(torch.randn(64, 140, device=device)[:, ::2])
    start, copies = twins(params), twins(params)
    options = {"lr": 0.1, "weight_decay": 0, "ns_dtype": torch.float32}
    optimizer = hwoptim.Muon([{"params": params, "stacked": False}], state_dtype="int8", **options)
    take_steps(3, optimizer, hwoptim.Muon([{"params": copies, "stacked": False}], **options))
    for param, wide, old in zip(params, copies, start, strict=True):
        assert "momentum_buffer" not in optimizer.state[param]
        assert 1e-3 < distance((param - old).detach(), (wide - old).detach()) < 0.05


def test_a_nan_shows_in_its_own_matrix_and_in_no_other_of_the_batch():
    params = model([(6, 20)] * 3)
    params[1].grad[2, 3], params[2].grad = torch.nan, torch.zeros(6, 20)
    hwoptim.Muon(params).step()
    assert [bool(param.isnan().any()) for param in params] == [False, True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"weight_update": "master24", "state_dtype": "int8", "ns_dtype": torch.bfloat16},
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in (
                {"weight_update": "master", "state_dtype": torch.float32},
                {"weight_update": "stochastic", "seed": 3},
                {"weight_update": "kahan", "ns_dtype": torch.float16},
            )
        ),
    ],
    ids=str,
)
def test_small_updates_reach_a_narrow_weight_and_it_resumes_bit_for_bit(device, options):
    def make(params, **more):
        groups = [{"params": params[:2]}, {"params": params[2:], "use_muon": False}]
        return hwoptim.Muon(groups, lr=0.002, weight_decay=0, **more)

    narrow = model([(16, 300), (16, 300), (9,)], dtype=torch.bfloat16, device=device)
    narrow[0].data.fill_(1.5)
    first = make(narrow, **options)
    first.step()
    state = first.state[narrow[0]]
    kept = state.get("master_param", narrow[0].detach().float() + state.get("compensation", 0))
    if "low_byte" in state:
        kept = join(narrow[0].detach(), state["low_byte"])
    # Each update is about a hundredth of a unit in the last place, so only their sum can be judged.
    exact = -0.002 * orthogonalised(narrow[0].grad)
    assert float(((kept - 1.5) * exact).sum() / exact.square().sum()) == pytest.approx(1, abs=0.5)

    resumed = twins(narrow)
    second = make(resumed)
    second.load_state_dict(through_a_file(first))
    assert second.param_groups[0].items() >= options.items()
    new_gradients(narrow, resumed)
    first.step()
    second.step()
    assert_same(resumed, narrow)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])


def test_a_deep_copy_steps_its_own_tensors():
    optimizer = hwoptim.Muon(model(), ns_dtype=torch.float32)
    optimizer.step()
    clone = copy.deepcopy(optimizer)
    take_steps(2, optimizer, clone)
    assert_same(clone.param_groups[0]["params"], optimizer.param_groups[0]["params"])


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.ones(3)]}, '"use_muon": False'),
        ({"params": [torch.ones(3, 3, dtype=torch.complex64)]}, "real matrices"),
        ({"ns_dtype": "bf16"}, "use one of torch.float64"),
        ({"adjust_lr_fn": "rms"}, "match_rms_adamw"),
        ({"ns_steps": 100}, "up to 99"),
        ({"ns_coefficients": (1, 2)}, "a, b and c"),
        ({"offload": True}, "only with use_muon=False"),
        ({"use_muon": False, "betas": (0.9, 1)}, "Invalid betas"),
    ],
)
def test_a_bad_group_is_refused_and_leaves_no_trace(group, message):
    optimizer = hwoptim.Muon(model())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": model()} | group)
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_is_refused():
    (param,) = model([(4, 4)])
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        hwoptim.Muon([param]).step()


@pytest.mark.parametrize(
    "laid_out",
    [
        lambda t: t,
        lambda t: t.mT.contiguous().mT,
        lambda t: t.permute(1, 0, 2).contiguous().permute(1, 0, 2),
    ],
)
def test_each_expert_of_a_stack_is_stepped_alone(device, laid_out):
    stack = laid_out(torch.randn(3, 24, 10, device=device))
    stack.grad = laid_out(
        torch.randn_like(stack) * torch.tensor([1, 10, 100], device=device)[:, None, None]
    )
    settings = {"lr": 0.1, "weight_decay": 0.1}
    wanted = [
        exact_step("muon", w, g, [0 * w], 1, **settings)[0]
        for w, g in zip(stack.cpu(), stack.grad.cpu(), strict=True)
    ]
    hwoptim.Muon([{"params": [stack], "stacked": True}], ns_dtype=torch.float32, **settings).step()
    torch.testing.assert_close(stack.cpu().double(), torch.stack(wanted), rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(8, 32, 16), (16, 8, 5), (2, 4, 64, 64)])
def test_a_shape_that_may_be_a_stack_or_a_convolution_must_be_named(shape):
    with pytest.raises(ValueError, match='Give its group "stacked": True for a stack'):
        hwoptim.Muon([parameter(*shape)])
