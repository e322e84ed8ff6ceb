"""Muon in the optimizer benchmark, the study of its products, and the sharded step."""

import pytest

import hwoptim
from hwbench import Case
from hwbench.planning.protocol import RunInputs
from hwbench.running.switches import current_switches, switched_to
from hwoptim.muon import newton_schulz
from hwsuites.optimizer import shapes
from hwsuites.optimizer.shapes import matrices_of
from hwsuites.optimizer.step import muon_step
from hwsuites.studies import newton_schulz as study
from hwsuites.studies.sharding import sharded_step


@pytest.fixture(autouse=True)
def few_matrices(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "few", [(32, 48), (32, 48), (7,), (64, 16)])


@pytest.fixture(autouse=True)
def switches_put_back():
    """The study sets torch's process-wide switches, which outside tests the engine restores."""
    with switched_to(current_switches()):
        yield


def step_of(impl="hwoptim", dtype="fp32", device="cpu"):
    axes = {"optimizer": "muon", "shapes": "few", "dtype": dtype, "state_dtype": "param"}
    return muon_step(Case(axes | {"impl": impl}, device))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("impl", "dtype", "precision", "most"),
    [
        ("hwoptim-ns-bf16", "fp32", "bf16", 0.05),
        ("torch-ns-fp32", "fp32", "fp32", 1e-5),
        ("hwoptim-ns-fp32", "fp32", "fp32", 1e-5),
        ("torch-forloop", "fp32", "bf16", 0.05),
        ("torch-forloop", "bf16", "bf16", 0.2),
    ],
)
def test_a_right_step_passes_again_and_again(device, impl, dtype, precision, most):
    timed = step_of(impl, dtype, device)
    first = timed.check()["rel_error"]
    assert most / 30 < first < most
    assert timed.check()["rel_error"] == first
    assert timed.details["precision"] == precision


@pytest.mark.parametrize("impl", ["torch-ns-fp32", "hwoptim-ns-fp32"])
def test_the_operations_are_those_that_torch_counts_in_the_step(monkeypatch, impl):
    from torch.utils.flop_counter import FlopCounterMode

    monkeypatch.setattr(newton_schulz, "_SIDE_FOR_STRIPS", 0)
    monkeypatch.setattr(newton_schulz, "_STRIP_ON_A_CPU", 16)
    monkeypatch.setitem(shapes.SHAPES, "few", [(32, 48), (32, 48), (7,), (300, 50)])
    timed = step_of(impl)
    timed.before()
    with FlopCounterMode(display=False) as counter:
        timed.run()
    assert timed.flops == counter.get_total_flops()


@pytest.mark.parametrize(
    "fault",
    [{"ns_steps": 2}, {"nesterov": False}, {"weight_decay": 0}, {"momentum": 0.9}, {"idle": 0}],
    ids=str,
)
def test_a_wrong_step_fails(monkeypatch, fault):
    class Faulty(hwoptim.Muon):
        def step(self):
            self.param_groups[0].update(fault)
            if "idle" in fault:
                # Its momentum moves, and it is not the one of its shape that float64 judges.
                weight = self.param_groups[0]["params"][0]
                old = weight.detach().clone()
                super().step()
                weight.data.copy_(0.98 * old)
            else:
                super().step()

    monkeypatch.setattr(hwoptim, "Muon", Faulty)
    with pytest.raises(AssertionError):
        step_of().check()


def test_the_study_orders_the_arithmetics_and_labels_an_emulated_card():
    shared = {}

    def found(dtype, mode="strict", **card):
        axes = {"width": 64, "dtype": dtype, "mode": mode} | card
        work = study.one_matrix(Case(axes, "cpu", _shared=shared))
        assert getattr(work, "provenance", "measured") == ("emulated" if card else "measured")
        return work.check()

    wide, half = found("fp32"), found("fp16", gpu="h100")
    others = found("fp16", "16-bit-accumulation", gpu="h100"), found("bf16")
    errors = [each["rel_error"] for each in (wide, half, *others)]
    assert errors == sorted(set(errors))
    assert wide["orthogonality_error"] == pytest.approx(wide["exact_orthogonality_error"], rel=1e-3)
    with pytest.raises(NotImplementedError, match="choose a `gpu`"):
        found("bf16", "reduced")


def test_the_studys_check_can_fail(monkeypatch):
    monkeypatch.setattr(newton_schulz.Iteration, "_factor", lambda _, __, gram, *___: (gram, 1))
    with pytest.raises(AssertionError, match="from float64's"):
        study.one_matrix(Case({"width": 64, "dtype": "fp32", "mode": "strict"}, "cpu")).check()


@pytest.mark.slow
def test_the_arithmetic_of_the_products_reaches_the_loss():
    axes = {"workload": "transformer", "size": "brief", "steps": 10, "lr": 3e-3, "seed": 0}
    shared, losses = {}, set()
    for own in ({"mode": "strict"}, {"mode": "reduced", "gpu": "h100"}):
        run = study.training(Case(axes | own | {"dtype": "bf16"}, "cpu", _shared=shared))
        found = run.check()
        assert 0 < abs(found["loss_excess_pct"]) < 0.5
        losses.add(found["final_loss"])
    assert len(losses) == 2


@pytest.mark.slow
def test_two_ranks_check_their_shards_and_end_with_their_group():
    import psutil

    shared, before = {}, psutil.Process().children()
    for impl in ("hwoptim", "hwoptim-local"):
        axes = {"shapes": "many-small", "dtype": "fp32", "impl": impl}
        timed = sharded_step(Case(axes, "cpu", _shared=shared))
        assert 0 < timed.check()["rel_error"] < 1e-4
        assert timed.details["backend"].startswith("numba")
        assert timed.run() == [None, None]
    assert len(psutil.Process().children()) == len(before) + 2
    del timed, shared
    assert psutil.Process().children() == before


def test_a_users_experts_are_timed_each_alone():
    case = Case({"shapes": "moe"}, "cpu", _inputs=RunInputs({"moe": [[3, 32, 16], [8, 8, 5], [8]]}))
    assert matrices_of(case) == [(32, 16)] * 3 + [(8, 8, 5)]
