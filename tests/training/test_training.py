"""The workloads, the recipes, and what is measured of a run."""

import math
import shutil
from dataclasses import asdict, replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import hwoptim
from hwbench import Case
from hwsuites.convergence.axes import SIZES
from hwsuites.convergence.cases import described, training_run
from hwsuites.convergence.cpu_arithmetic import Widened
from hwsuites.convergence.history import (
    History,
    margin_pct,
    outcome_of,
    steps_to,
    target_loss,
    train,
)
from hwsuites.convergence.recipes import RECIPES
from hwsuites.convergence.snippet import Loop, torch_lines
from hwsuites.convergence.task import Task, load_workload
from hwsuites.convergence.trainer import Trainer, in_mode, lr_share
from hwsuites.convergence.workloads.gru import Gru
from hwsuites.convergence.workloads.text import LanguageModel
from hwsuites.floats import DTYPES
from hwsuites.gemm.emulation import emulate
from hwsuites.studies.bias_correction import CorrectedAdam, step_change
from tests.training.toys import Experts, configuration, linear, mean_output, regression, task


def usual(name, size="small", **changes):
    optimizer = "rowwise-adagrad" if name == "skip-gram" else "adamw"
    return configuration(optimizer=optimizer, lr=SIZES[name][size].lr, **changes)


def test_the_gru_learns_and_fp16_fails_in_two_ways_that_our_recipes_escape(any_device):
    gru = Task(load_workload("gru", "small"), any_device, 0, steps=100)
    control = train(Trainer(gru, usual("gru").baseline))
    assert control.final_loss < 0.8 * gru.workload.trivial_loss

    wanted = {
        ("fp16", "torch-foreach"): "non-finite",
        ("fp16", "torch-fused"): "diverged",
        ("bf16", "torch-fused"): "degraded",
        ("bf16-kahan", "hwoptim"): "matches",
    }
    runs = {key: train(Trainer(gru, usual("gru", recipe=key[0], impl=key[1]))) for key in wanted}
    assert {key: outcome_of(run, control) for key, run in runs.items()} == wanted
    assert runs["fp16", "torch-fused"].underflowed_share > 0.05


def test_an_emulated_card_trains_with_its_own_bits_and_has_no_speed(any_device):
    axes = {"workload": "transformer", "size": "brief", "steps": 10, "optimizer": "adamw"}
    axes |= {"lr": 3e-3, "seed": 0, "recipe": "bf16-autocast", "impl": "torch-fused", "eps": 1e-8}
    shared, losses = {}, set()
    for gpu, mode in [("a100", "strict"), ("h100", "strict"), ("h100", "fp8-fast-accumulation")]:
        run = training_run(Case(axes | {"gpu": gpu, "mode": mode}, any_device, _shared=shared))
        assert (run.provenance, run.details["outcome"]) == ("emulated", "matches")
        losses.add(run.check()["final_loss"])
    assert len(losses) == 3


@pytest.mark.parametrize(
    ("recipe", "mode", "gpu", "exists"),
    [
        ("fp16", "16-bit-accumulation", "v100", True),
        ("fp32", "tf32", "a100", True),
        ("bf16-kahan", "fp8", "ada", True),
        ("bf16", "strict", "v100", False),
        ("fp32", "strict", "h100", False),
        ("fp16", "no-split-k", "h100", False),
        ("bf16", "fp8", "a100", False),
        ("bf16", "fp8", "none", False),
    ],
)
def test_an_emulated_card_has_only_its_own_formats(recipe, mode, gpu, exists):
    assert configuration(recipe=recipe, mode=mode, gpu=gpu).exists == exists


@pytest.mark.parametrize("name", ["transformer", "skip-gram"])
def test_the_text_workloads_beat_a_trivial_predictor(name, any_device):
    text = Task(load_workload(name, "small"), any_device, 0, 100 if name == "transformer" else None)
    assert train(Trainer(text, usual(name))).final_loss < 0.9 * text.workload.trivial_loss


@pytest.mark.parametrize("name", ["gru", "transformer", "skip-gram"])
def test_a_seed_decides_the_curve(name):
    def curve(seed):
        own = Task(load_workload(name, "small"), "cpu", seed, steps=10)
        return train(Trainer(own, usual(name, recipe="bf16", seed=seed))).held_out_loss

    assert curve(1) == curve(1) != curve(2)


@pytest.mark.parametrize("name", ["gru", "transformer", "skip-gram"])
@pytest.mark.slow
def test_a_large_workload_takes_a_step(name, any_device):
    workload = replace(load_workload(name, "large"), batch_size=2)
    trainer = Trainer(Task(workload, any_device, 0), usual(name, "large"))
    assert 0.8 < trainer.step(trainer.begin_step()) / workload.trivial_loss < 2.5


@pytest.mark.parametrize("name", ["gru", "transformer"])
def test_held_out_examples_are_not_trained_on(name):
    workload = load_workload(name, "small")
    seen, unseen = (
        {tuple(row) for row in p[0].tolist()} for p in (workload.train, workload.held_out)
    )
    assert len(seen & unseen) <= (0 if name == "gru" else 0.05 * len(unseen))


def test_our_gru_is_torchs():
    ours, theirs = Gru(5, 7), torch.nn.GRU(5, 7, batch_first=True)
    for layer, kind in ((ours.from_input, "ih"), (ours.from_state, "hh")):
        layer.load_state_dict({k: getattr(theirs, f"{k}_{kind}_l0") for k in ("weight", "bias")})
    x = torch.randn(3, 4, 5)
    torch.testing.assert_close(ours(x), theirs(x)[0])


def test_the_language_model_cannot_see_ahead():
    model, tokens = LanguageModel(16, 2, 8), torch.randint(255, (3, 8))
    changed = (model(tokens) != model(tokens + (torch.arange(8) == 5))).any(-1)
    assert changed.tolist() == [[False] * 5 + [True] * 3] * 3


@pytest.mark.parametrize("autocast", [False, True])
def test_widened_products_are_strict_ones_forwards_and_backwards(autocast):
    # Whole numbers, whose sums are exact in fp32 in any order and too long for bf16.
    x, w = (
        torch.randint(30, (40, 40)).to(torch.float32 if autocast else torch.bfloat16) for _ in "xw"
    )
    results = []
    for forward, backward in (
        (Widened(torch.bfloat16), torch.enable_grad()),
        [emulate("strict")] * 2,
    ):
        leaf = w.clone().requires_grad_()
        with torch.autocast("cpu", enabled=autocast), forward:
            y = torch.nn.functional.linear(x, leaf) + torch.nn.functional.linear(x.T, leaf)
        with backward:
            y.backward(x.bfloat16())
        results.append((y, leaf.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert results[0][0].dtype == torch.bfloat16


def test_an_emulated_mode_reaches_the_gradients():
    def gradient(mode):
        trainer = Trainer(Task(regression(), "cpu", 0), configuration("bf16", mode=mode))
        trainer.backward(trainer.forward(trainer.begin_step()))
        return trainer.params["0.weight"].grad

    assert not torch.equal(gradient("strict"), gradient("reduced"))


@pytest.mark.parametrize(("recipe", "lost"), [("bf16", 1), ("bf16-master", 0), ("bf16-kahan", 0)])
def test_updates_that_rounding_loses_are_counted(recipe, lost):
    toy = task(linear([1, 1]), mean_output, torch.tensor([[1.0, 0.0]]))
    history = train(Trainer(toy, configuration(recipe, lr=5e-4)))
    assert (history.updates_due, history.updates_lost) == (10, 10 * lost)


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({"held_out_loss": [4, 2.019]}, "matches"),
        ({"held_out_loss": [4, 2.021]}, "degraded"),
        ({"held_out_loss": [4, 1.9]}, "degraded"),
        ({"held_out_loss": [4, 4.1]}, "diverged"),
        ({"largest_weight": 11}, "diverged"),
        ({"finite": False}, "non-finite"),
    ],
)
def test_outcomes(changes, wanted):
    control = History([0, 10], [4, 2], largest_weight=1)
    assert outcome_of(replace(control, **changes), control) == wanted


def test_the_margin_is_narrower_where_fp32_learns_little():
    assert margin_pct(History([0, 10], [2.1, 2])) == pytest.approx(0.25)


def test_a_users_model_may_checkpoint_its_activations():
    def loss(model, x):
        return checkpoint(model, x, use_reentrant=False).square().mean()

    history = train(Trainer(task(linear([1]), loss, torch.ones(4, 1)), configuration("bf16")))
    assert history.final_loss < 0.9


def test_steps_to_the_target_are_interpolated():
    control = History([0, 10, 20], [4, 3, 2])
    assert steps_to(target_loss(control), control) == pytest.approx(18)
    assert steps_to(1.9, control) == math.inf


@pytest.mark.parametrize(
    "chosen",
    [
        *(
            configuration(name)
            for name, recipe in RECIPES.items()
            if not (recipe.makes_kernels or recipe.base or recipe.fp8)
        ),
        configuration("fp32", "torch-foreach", eps=1e-3),
        configuration("fp32", "tests.training.toys:UsersAdamW"),
        configuration("bf16", optimizer="lion"),
        configuration("bf16-kahan", "hwoptim-release"),
        configuration("fp32", optimizer="muon"),
        configuration("fp16-autocast-scaled", "torch-forloop", optimizer="muon"),
    ],
    ids=lambda chosen: f"{chosen.optimizer}-{chosen.recipe}-{chosen.impl}",
)
def test_the_printed_lines_train_as_the_run_did(chosen, any_device):
    own = Task(regression(), any_device, 0)
    with in_mode("strict", own.device):
        trainer = Trainer(own, chosen)
        # A GPU's own dropout draws other masks than a judged run's.
        trainer.products, trainer.pairs_dropout = "native", own.accelerator.is_host
        batches = own.batches(DTYPES[chosen.parts.weights])
        batches = [next(batches) for _ in range(3)]
        for batch in batches:
            trainer.step(batch)

    torch.manual_seed(0)
    names = {"model": own.new_model(torch.float32), "lr": chosen.lr, "batches": batches}
    exec(
        "\n".join(torch_lines(chosen, own.accelerator.kind)), names | {"loss_of": own.workload.loss}
    )
    wanted = trainer.model.state_dict()
    torch.testing.assert_close(names["model"].state_dict(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_a_compiled_recipe_runs_compiled_kernels_and_prints_the_line(any_device):
    own = Task(load_workload("transformer", "brief"), any_device, 0, steps=5)
    chosen = usual("transformer", recipe="fp32-compiled", impl="torch-fused")
    eager = train(Trainer(own, chosen.baseline))
    graphs = counters["stats"]["unique_graphs"]
    assert train(Trainer(own, chosen)).final_loss == pytest.approx(eager.final_loss, rel=1e-3)
    assert counters["stats"]["unique_graphs"] > graphs
    assert "model.compile(dynamic=False)" in torch_lines(chosen, own.accelerator.kind)


def test_muon_tells_a_models_experts_from_its_convolutions_and_so_do_the_printed_lines():
    own, chosen = (
        Task(replace(regression(), model=Experts), "cpu", 0),
        configuration(optimizer="muon"),
    )
    trainer = Trainer(own, chosen)
    names = {"model": own.new_model(torch.float32), "lr": chosen.lr, "batches": []}
    loop = Loop.of(described(own, chosen, ()))
    exec("\n".join(torch_lines(chosen, own.accelerator.kind, loop)), names)
    for optimizer in (trainer.optimizer, names["optimizer"]):
        groups = [group for group in optimizer.param_groups if "stacked" in group]
        found = {group["stacked"]: [p.shape for p in group["params"]] for group in groups}
        assert found == {True: [(5, 6, 6)], False: [(4, 5, 6)]}


@pytest.mark.parametrize(
    ("recipe", "mode", "acts_as"),
    [
        ("fp16-autocast-scaled", "16-bit-accumulation", "reduced"),
        ("bf16-autocast", "fp8", "strict"),
    ],
)
def test_on_an_emulated_card_muon_multiplies_in_bf16(recipe, mode, acts_as):
    own = Task(load_workload("transformer", "brief"), "cpu", 0)
    trainer = Trainer(own, configuration(recipe, optimizer="muon", mode=mode, gpu="h100"))
    trainer.scaler = torch.amp.GradScaler("cpu", enabled=False)
    group = trainer.optimizer.param_groups[0]
    weight = group["params"][0]
    twin = weight.detach().clone()
    weight.grad = twin.grad = torch.randn_like(twin) / twin.numel()
    with emulate(acts_as, gpu="h100"):
        hwoptim.Muon([group | {"params": [twin]}], ns_dtype=torch.bfloat16).step()
    trainer.update()
    assert torch.equal(weight, twin)


def test_the_rate_rises_and_then_falls_to_a_tenth():
    assert [lr_share(step, 200) for step in (1, 5, 100, 200, 300)] == pytest.approx(
        [0.1, 0.5, 0.55, 0.1, 0.1]
    )


def test_correction_in_double_is_torchs_adam():
    weights = [torch.ones(9, dtype=torch.float64) for _ in range(2)]
    optimizers = (
        CorrectedAdam(weights[:1], 0.1, 0.999, "double"),
        torch.optim.Adam(weights[1:], 0.1),
    )
    for _ in range(5):
        weights[0].grad = weights[1].grad = 1e-8 * torch.randn(9, dtype=torch.float64)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(*weights, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("beta2", "correction", "error_of_c2"),
    [
        (0.999, "float", 6.7e-6),
        (0.9999, "float", 9.9e-5),
        (0.9999, "float-correction-only", 2.2e-4),
    ],
)
def test_a_step_moves_by_half_the_error_of_the_second_correction(beta2, correction, error_of_c2):
    assert step_change(beta2, correction, 10) == pytest.approx(error_of_c2 / 2, rel=0.1)


def test_a_step_of_torchs_that_skips_weights_is_not_blamed_on_the_precision(monkeypatch):
    def step_the_tail(optimizer):
        optimizer.param_groups[0]["params"][0][-3:] -= 1

    monkeypatch.setattr(torch.optim.SGD, "step", step_the_tail)
    axes = asdict(configuration("bf16", "torch-fused", optimizer="sgd")) | {"size": "small"}
    with pytest.raises(NotImplementedError, match="leaves such weights unchanged"):
        training_run(Case(axes, "cpu"))


def test_a_card_without_tf32_does_not_train_under_its_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with pytest.raises(NotImplementedError, match="no TF32"):
        training_run(Case(asdict(configuration(mode="tf32")) | {"size": "small"}, "cuda:0"))
