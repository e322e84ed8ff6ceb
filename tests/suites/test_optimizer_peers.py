"""Lion, the weight updates and the peers in the optimizer benchmark."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from hwbench.errors import UnavailableError
from hwbench.planning.protocol import REGISTRY
from hwbench.planning.suite_file import grid_of
from hwbench.store.schema import Metric
from hwsuites.optimizer import predictions
from hwsuites.optimizer.predictions import Expected, Inputs, predictor
from hwsuites.optimizer.step import optimizer_step
from hwsuites.rule_settings import STEPPING
from tests.page.test_figures import charts_in
from tests.suites import stand_ins
from tests.suites.test_optimizer_suite import case_of, plant, with_options
from tests.synthetic import made_up, write_run


@pytest.mark.parametrize(
    ("optimizer", "impl", "dtype", "moved", "state"),
    [
        ("lion", "hwoptim", "fp32", 20, 4),
        ("lion", "hwoptim", "bf16", 10, 2),
        ("lion", "hwoptim-stochastic", "bf16", 10, 2),
        ("lion", "hwoptim-kahan", "bf16", 14, 4),
        ("lion", "hwoptim-master", "bf16", 18, 6),
        ("adamw", "hwoptim-stochastic", "bf16", 14, 4),
        ("adamw", "hwoptim-kahan", "bf16", 18, 6),
        ("adamw", "hwoptim-master", "bf16", 22, 8),
    ],
)
def test_our_steps_pass_and_count_their_bytes(any_device, optimizer, impl, dtype, moved, state):
    timed = optimizer_step(case_of("flat-4k", dtype, impl, any_device, optimizer=optimizer))
    found = timed.check()
    assert timed.bytes_moved == moved * 4096
    assert found["state_bytes_per_param"] == pytest.approx(state, rel=1e-2)
    assert (found["rel_error"] < 0.01) == (dtype == "fp32" or impl.endswith(("kahan", "master")))


def check_faulty_lion(monkeypatch, fault, impl="hwoptim"):
    plant(monkeypatch, "Lion", fault)
    optimizer_step(case_of(dtype="bf16", impl=impl, optimizer="lion")).check()


@pytest.mark.parametrize("update", ["stochastic", "kahan", "master"])
def test_nearest_rounding_does_not_pass_for_another_update(monkeypatch, update):
    with pytest.raises(AssertionError, match="weight"):
        check_faulty_lion(monkeypatch, with_options(weight_update="nearest"), f"hwoptim-{update}")


def test_truncating_does_not_pass_for_stochastic_rounding():
    exact = 1 + torch.rand(10_000, dtype=torch.float64)
    expected = Expected(exact, 0 * exact)
    noise = torch.rand_like(exact)
    predictions.require_stochastic("w", ((128 * exact + noise).floor() / 128).bfloat16(), expected)
    with pytest.raises(AssertionError, match="farther"):
        predictions.require_stochastic("w", ((128 * exact).floor() / 128).bfloat16(), expected)


def test_lion_may_take_either_sign_only_where_the_blend_is_about_zero():
    mean = torch.full((2,), 0.1, dtype=torch.float64)
    grad = torch.tensor([-0.9 + 1e-9, -0.8], dtype=torch.float64)
    given = Inputs(0 * mean, grad, [mean], mean, 1, STEPPING["lion"].timed)
    uphill = torch.full_like(mean, 1e-4)
    wanted = predictor("lion")(given, predictions.roundoffs_of(torch.float32, widens=True), uphill)
    assert wanted.weight.value.tolist() == pytest.approx([1e-4, -1e-4])


def check_as_deepspeed(monkeypatch, make, dtype="fp32"):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    for name in ("deepspeed", "deepspeed.ops.lion"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(DeepSpeedCPULion=make))
    return optimizer_step(case_of(dtype=dtype, impl="deepspeed", optimizer="lion")).check()


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_fault_of_deepspeeds_vector_lion_is_caught(monkeypatch, dtype):
    check_as_deepspeed(monkeypatch, stand_ins.CPULion, dtype)
    with pytest.raises(AssertionError, match=r"^weight: \d{5} of"):
        check_as_deepspeed(monkeypatch, stand_ins.CPULionOfRelease0197, dtype)


@pytest.mark.parametrize(
    ("impl", "module", "remedy"),
    [
        ("deepspeed", "deepspeed", "pip install deepspeed"),
        ("optimi", "optimi", "pip install torch-optimi"),
        ("lion-pytorch", "lion_pytorch", "pip install lion-pytorch"),
    ],
)
def test_a_missing_peer_says_how_to_get_it(monkeypatch, impl, module, remedy):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnavailableError, match=f"is not installed: {remedy}"):
        optimizer_step(case_of(impl=impl, optimizer="lion"))


def test_a_missing_compiler_is_named(monkeypatch):
    def fails_to_build(*_, **__):
        raise RuntimeError("the op failed to build")

    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UnavailableError, match="no-such-compiler was not found"):
        check_as_deepspeed(monkeypatch, fails_to_build)
    with pytest.raises(UnavailableError, match="no-such-compiler was not found"):
        optimizer_step(case_of(impl="torch-compile"))


@pytest.mark.parametrize("optimizer", ["adamw", "lion"])
def test_a_step_that_was_not_compiled_is_not_timed_as_compiled(monkeypatch, optimizer):
    monkeypatch.setenv("CXX", sys.executable)
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    with pytest.raises(UnavailableError, match="compiled nothing"):
        optimizer_step(case_of(impl="torch-compile", optimizer=optimizer)).check()


@pytest.mark.parametrize(
    ("optimizer", "impl"),
    [
        ("adamw", "optimi"),
        ("lion", "optimi"),
        ("lion", "lion-pytorch"),
        # DeepSpeed compiles its C++ when it is first used.
        *(pytest.param(name, "deepspeed", marks=pytest.mark.slow) for name in ("adamw", "lion")),
    ],
)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_installed_peers_follow_their_rules(any_device, optimizer, impl, dtype):
    if not find_spec(impl.replace("-", "_")):
        pytest.skip(f"needs {impl}")
    if impl == "deepspeed" and any_device != "cpu":
        pytest.skip("only its steps for the CPU are peers")
    timed = optimizer_step(case_of("flat-4k", dtype, impl, any_device, optimizer=optimizer))
    timed.check()
    assert impl in timed.details["backend"]


def test_combinations_that_mean_nothing_are_no_cases():
    points = list(grid_of(REGISTRY["optimizer"], {"shapes": "gpt2"}).points())
    assert {p["dtype"] for p in points if p["impl"] == "hwoptim-kahan"} == {"fp16", "bf16"}
    assert {p["optimizer"] for p in points if p["impl"] == "torch-fused"} == {"adamw"}
    assert {p["optimizer"] for p in points if p["impl"] == "lion-pytorch"} == {"lion"}


def test_figures_keep_optimizers_and_updates_apart(tmp_path):
    records = []
    for optimizer in ("adamw", "lion"):
        for shapes in ("gpt2", "flat-1m"):
            for impl in ("hwoptim", "hwoptim-kahan"):
                axes = {"optimizer": optimizer, "shapes": shapes, "dtype": "bf16", "impl": impl}
                numbers = {"speedup": 2.0, "params": 1e6, "gb_per_s": 9.0}
                records.append(made_up("optimizer", axes | {"state_dtype": "param"}, numbers))
            records[-1].metrics["slowdown"] = Metric(1.3, "x", "lower")
    write_run(tmp_path, records)
    rows = {name: charts_in(tmp_path, name)[0]["y"]["order"] for name in ("speedup", "slowdown")}
    plain = ["adamw gpt2 bf16, bf16 state", "lion gpt2 bf16, bf16 state"]
    assert rows["slowdown"] == plain
    assert rows["speedup"] == [name + end for name in plain for end in ("", ": hwoptim-kahan")]
    assert len(charts_in(tmp_path, "sweep")) == 2
