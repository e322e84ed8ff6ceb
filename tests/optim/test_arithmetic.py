"""AdamW on every back end, against ONNX Runtime, torch and float64."""

import json

import pytest
import torch

from hwoptim import AdamW
from hwoptim.reference import exact_step
from tests.optim.helpers import (
    DTYPES,
    NEAREST,
    SENSITIVE,
    assert_same,
    assert_states_close,
    new_gradients,
    parameter,
    twins,
)
from tests.processes import CHECKOUT

ORT_VECTORS = CHECKOUT.parent / "shared" / "data" / "ort-adamw"
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


@pytest.mark.skipif(not ORT_VECTORS.is_dir(), reason="ONNX Runtime's vectors are not here")
@pytest.mark.parametrize("reloading", [False, True])
@pytest.mark.parametrize(
    ("number", "options"),
    [(0, {"weight_decay": 0.01}), (1, {"mode": "huggingface", "eps": 1e-6, "weight_decay": 0})],
)
def test_reproduces_onnx_runtime_vectors(device, number, options, reloading):
    recorded = json.loads(
        (ORT_VECTORS / f"adamw_test_single_weight_mode_{number}.json").read_text()
    )
    weights, grads, means, squares = (
        torch.tensor(recorded[key]["fc1.weight"], device=device)
        for key in ("Parameters", "Gradients", "Momentum1s", "Momentum2s")
    )
    param = weights[0].clone()
    optimizer = AdamW([param], lr=1e-3, **options)
    for step, grad in enumerate(grads, 1):
        param.grad = grad
        optimizer.step()
        state = optimizer.state[param]
        for found, wanted, atol in (
            (param, weights[step], 3e-7),
            (state["exp_avg"], means[step], 2e-7),
            (state["exp_avg_sq"], squares[step], 3e-9),
        ):
            torch.testing.assert_close(found, wanted, rtol=0, atol=atol)
            if reloading:
                found.copy_(wanted)
    assert step == 10


# From w = 1 and g = 0.01 with lr 0.5, decay 0.4, eps 0.01 and betas (0.9, 0.99), worked by hand:
# m = 0.001, sqrt(v) = 0.001, c1 = 0.1 and sqrt(c2) = 0.1.
@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"mode": "pytorch"}, 0.8 - 0.5 * 0.01 / (0.01 + 0.01)),
        ({"mode": "huggingface"}, (1 - 0.5 * 0.001 / 0.011) * 0.8),
    ],
)
def test_a_case_that_the_other_mode_fails(device, options, wanted):
    settings = {"lr": 0.5, "weight_decay": 0.4, "eps": 0.01, "betas": (0.9, 0.99)}
    found = {}
    for mode in ("pytorch", "huggingface"):
        param = torch.ones(1, dtype=torch.float64, device=device)
        param.grad = torch.full_like(param, 0.01)
        zero = torch.zeros_like(param)
        exact = exact_step(
            "adamw", param.clone(), param.grad, [zero, zero], 1, mode=mode, **settings
        )
        AdamW([param], mode=mode, **settings).step()
        found[mode] = param.item()
        assert exact[0].item() == pytest.approx(found[mode], rel=1e-14)
    assert found.pop(options["mode"]) == pytest.approx(wanted, rel=1e-14)
    assert abs(found.popitem()[1] - wanted) > 0.2


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
def test_follows_torch_for_1000_steps(backend, device, dtype, atol):
    ours = [parameter(67, dtype=dtype, device=device)]
    theirs = twins(ours)
    optimizers = AdamW(ours, lr=3e-3), torch.optim.AdamW(theirs, lr=3e-3)
    drift = torch.randn_like(ours[0])
    # The interpreter takes 20 ms a step.
    for _ in range(150 if backend == "triton" else 1000):
        noise = torch.randn_like(drift)
        for (param,), optimizer in zip((ours, theirs), optimizers, strict=True):
            param.grad = param.detach() - drift + noise
            optimizer.step()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=atol)
    assert_states_close(*optimizers, rtol=0, atol=atol)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("state_dtype", [None, torch.float32])
@pytest.mark.parametrize("decay", [0.75, 1.5])
def test_every_16_bit_value_rounds_as_torch_does(backend, device, dtype, state_dtype, decay):
    # Both factors are exact in fp32 and put many products on a tie; 1.5 overflows as well.
    param = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    if backend == "triton":
        # The interpreter misreads bf16 denormals.
        param = param[~(param.abs() < torch.finfo(torch.bfloat16).smallest_normal)]
    wanted = (param.float() * decay).to(dtype)
    param.grad = torch.zeros_like(param)
    optimizer = AdamW([param], lr=1, eps=1, state_dtype=state_dtype or dtype, **NEAREST)
    optimizer.param_groups[0]["weight_decay"] = 1 - decay
    optimizer.step()
    assert_same(param, wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_body_and_tail_move_alike(device, dtype):
    lengths = [1, 7, 8, 9, 31, 32, 33, 64, 65, 4097, 70_001]
    params = [torch.full((length,), 0.37, dtype=dtype, device=device) for length in lengths]
    start = params[0].clone()
    for param in params:
        param.grad = torch.full_like(param, 0.11)
    optimizer = AdamW(params, **SENSITIVE, **NEAREST, state_dtype=dtype)
    optimizer.step()
    optimizer.step()
    assert torch.cat(params).unique().tolist() == params[0].tolist() != start.tolist()
    assert [state["step"].item() for state in optimizer.state.values()] == [2] * len(lengths)


def test_fp64_scalars_keep_their_precision(device):
    param = parameter(1100, dtype=torch.float64, device=device)
    zero = torch.zeros_like(param)
    exact = exact_step(
        "adamw", param.detach(), param.grad, [zero, zero], 1, lr=0.1, betas=(0.9, 0.999)
    )
    optimizer = AdamW([param], lr=0.1, betas=(0.9, 0.999))
    optimizer.step()
    torch.testing.assert_close(param.detach(), exact[0], rtol=0, atol=2e-14)
    found = optimizer.state[param]["exp_avg_sq"]
    torch.testing.assert_close(found, exact[2], rtol=1e-15, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_gradient_spoils_its_own_element_only(device, dtype, poison):
    param = parameter(70, dtype=dtype, device=device)
    param.grad[[3, 69]] = poison
    optimizer = AdamW([param], amsgrad=True)
    optimizer.step()
    for tensor in (param, *(optimizer.state[param][key] for key in MOMENTS)):
        assert (~tensor.isfinite()).nonzero().flatten().tolist() == [3, 69]


def test_a_nan_with_a_full_payload_stays_a_nan_in_bf16(device):
    param = parameter(40, dtype=torch.bfloat16, device=device)
    optimizer = AdamW([param], state_dtype=torch.float32)
    optimizer.step()
    optimizer.state[param]["exp_avg"].view(torch.int32).fill_(0x7FFFFFFF)
    optimizer.step()
    assert param.isnan().all()


@pytest.mark.parametrize("options", [{"betas": (0.0, 0.0)}, {"lr": 0.0}, {"eps": 0.0}])
def test_hyperparameters_at_zero(device, options):
    ours = [parameter(40, device=device)]
    theirs = twins(ours)
    optimizers = AdamW(ours, **options), torch.optim.AdamW(theirs, **options)
    for _ in range(2):
        new_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
