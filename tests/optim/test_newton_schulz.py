"""The exactness of Muon's products, against float64's singular values and torch's own step."""

from functools import cache

import pytest
import torch

import hwoptim
from hwbench.running.switches import current_switches, switched_to
from hwoptim.muon import newton_schulz
from hwoptim.muon.newton_schulz import Iteration
from hwoptim.reference import orthogonalised
from hwsuites.convergence.task import load_workload
from hwsuites.convergence.workloads.text import LanguageModel, next_byte
from hwsuites.gemm.emulation import emulate

CPU = torch.device("cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    """Small matrices take long runs and strips, and "auto" is fp32."""
    for name in ("_SIDE_FOR_RUNS", "_ELEMENTS_FOR_RUNS_ON_A_CPU", "_SIDE_FOR_STRIPS"):
        monkeypatch.setattr(newton_schulz, name, 0)
    for name in ("_STRIP_ON_A_CPU", "_STRIP_IN_16_BITS", "_STRIP_ELSEWHERE"):
        monkeypatch.setattr(newton_schulz, name, 20)
    monkeypatch.setattr(newton_schulz, "_THREADS_FOR_A_STRIP", 1000)
    monkeypatch.setattr(newton_schulz, "_cpu_multiplies_bf16", lambda: False)


def update(gradient, kind=hwoptim.Muon, **options):
    weight = torch.zeros_like(gradient)
    weight.grad = gradient
    kind([weight], lr=1, momentum=0, **options).step()
    return -weight.cpu() / max(1, weight.shape[0] / weight.shape[1]) ** 0.5


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@cache
def real_gradients():
    (windows,) = load_workload("transformer", "small").train
    torch.manual_seed(0)
    model = LanguageModel(64, 1, windows.shape[1] - 1)
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    return torch.autograd.grad(next_byte(model, windows[:8]), matrices)


def with_singular_values(values, columns):
    rows = len(values)
    left, right = (torch.linalg.qr(torch.randn(n, rows))[0] for n in (rows, columns))
    return left * values @ right.T


@pytest.mark.parametrize(("dtype", "share"), [(BF16, 1), (FP16, 0.4), ("auto", 0.02), (FP32, 1e-3)])
def test_on_real_and_ill_conditioned_gradients_it_is_no_less_exact_than_torch(dtype, share):
    spread = [with_singular_values(torch.logspace(0, -end, 64), 200) for end in (3, 6)]
    rank_one = torch.randn(64, 1) * torch.randn(1, 200)
    for gradient in (*real_gradients(), *spread, spread[0].T.contiguous(), rank_one):
        exact = orthogonalised(gradient)
        torchs = error(update(gradient, torch.optim.Muon), exact)
        # A square one takes torch's own steps, and so errs as much.
        is_square = gradient.shape[0] == gradient.shape[1]
        assert Iteration(gradient.shape, CPU, dtype).has_long_runs != is_square
        found = error(update(gradient, ns_dtype=dtype), exact)
        assert found < share * torchs * (1.2 if is_square else 1)


@pytest.mark.parametrize("shape", [(2, 50, 200), (1, 50, 200), (1, 200, 50), (2, 50, 50)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, torch.float64], ids=str)
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_products_have_the_precision_that_is_asked_for_even_under_autocast(on, shape, dtype):
    matrices = torch.randn(shape, dtype=torch.float64)
    exact = torch.stack([orthogonalised(matrix) for matrix in matrices])
    iteration = Iteration(shape[1:], torch.device(on), dtype)
    with torch.autocast(on, FP16):
        found, again = (iteration.orthogonalise(matrices.to(on, copy=True)) for _ in range(2))
    assert 0.5 < error(found.cpu(), exact) / torch.finfo(dtype).eps < 50
    assert torch.equal(found, again)


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 6, 9])
@pytest.mark.parametrize("coefficients", [(3.4445, -4.775, 2.0315), (1.5, -0.5, 0), (2, 0, 0)])
def test_any_steps_and_coefficients_follow_float64(steps, coefficients):
    gradient, options = torch.randn(40, 160), {"ns_steps": steps, "ns_coefficients": coefficients}
    for dtype in ("auto", FP32):
        found = update(gradient, ns_dtype=dtype, **options)
        assert error(found, orthogonalised(gradient, **options)) < 1e-3


@pytest.mark.parametrize("dtype", [BF16, FP16, "auto"], ids=str)
@pytest.mark.parametrize("steps", [5, 30])
def test_no_gradient_makes_it_diverge(dtype, steps):
    normal, one = torch.randn(40, 160), torch.zeros(40, 160)
    one[3, 4] = 1
    rank_one = normal[:, :1] * normal[:1]
    gradients = [one, rank_one, normal**9, torch.ones(40, 160)]
    gradients += [size * rank_one for size in (0, 1e-40, 1e-20, 1e-9, 1e15, 1e30)]
    iteration = Iteration(normal.shape, CPU, dtype, steps=steps)
    found = iteration.orthogonalise(torch.stack(gradients)).float()
    assert torch.linalg.matrix_norm(found, 2).max() < 1.3


def test_bf16s_first_run_does_not_overshoot_where_two_rows_dominate():
    """The worst of a million whose smaller singular value peaks in the second step."""
    gradient = torch.tensor([[[1378.0, -192, -200, 493], [1037, -412, -463, 568]]])
    iteration = Iteration((2, 4), CPU, BF16)
    iteration.runs = [2, 1]
    assert torch.linalg.matrix_norm(iteration.orthogonalise(gradient).float(), 2) < 1.21


@pytest.mark.parametrize(
    ("mode", "dtype", "switches"),
    [("tf32", "auto", {}), ("16-bit-accumulation", FP16, {"fp16 accumulation": True})],
)
def test_coarser_products_than_the_dtypes_get_shorter_runs(mode, dtype, switches):
    gradient = real_gradients()[-1]
    with switched_to(switches), emulate(mode):
        found = update(gradient, ns_dtype=dtype)
    assert error(found, orthogonalised(gradient)) < 0.02


@pytest.mark.parametrize("rounds_sums", [True, False])
def test_a_card_that_rounds_bf16s_partial_sums_takes_torchs_own_steps(rounds_sums):
    """Emulated on a real gradient of this shape, longer runs would err by 14%, and these by 12%."""
    with switched_to(current_switches()):
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = rounds_sums
        assert Iteration((768, 3072), torch.device("cuda"), BF16).has_long_runs != rounds_sums
        assert Iteration((768, 3072), CPU, BF16).has_long_runs


def test_a_large_matrix_is_normalised_to_fp32s_precision():
    found = Iteration((600, 4000), CPU, FP32, steps=0).orthogonalise(torch.randn(1, 600, 4000))
    assert float(found.double().norm()) == pytest.approx(1, abs=1e-6)
