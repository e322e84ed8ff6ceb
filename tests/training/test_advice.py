"""What `advise` concludes from made-up runs."""

import math
from dataclasses import replace

import pytest
from scipy.stats import binomtest

import hwbench
from hwbench.analysis.figure_data import figure_frames
from hwbench.analysis.latest import latest_by_device
from hwbench.store.folders import read_runs
from hwbench.topics.training.incidence import binomial_interval_pct
from hwdash.training_figures import loss_curves
from tests.synthetic import made_up, write_run

RATES = (3e-3, 3e-4)


def runs(recipe, speedup, excesses=(0, 0.1, -0.1), *, outcome=None, rates=RATES, **changes):
    """A record for each rate and seed. Without a speed-up, they are emulations."""
    axes = {"workload": "gru", "size": "small", "steps": "usual", "optimizer": "adamw"}
    axes |= {
        "recipe": recipe,
        "impl": "hwoptim",
        "mode": changes.get("mode", "strict"),
        "eps": 1e-8,
    }
    records = []
    for lr in rates:
        for seed, excess in enumerate(excesses, changes.get("first_seed", 0)):
            died = math.isnan(excess)
            loss = 1 + excess / 100
            metrics = {"final_loss": loss, "control_loss": 1, "trivial_loss": 3, "margin_pct": 1}
            metrics |= {"loss_excess_pct": excess, "nonfinite": died, "steps_planned": 200}
            metrics |= {"largest_weight": 4000} | changes.get("metrics", {})
            found = "non-finite" if died else "matches" if abs(excess) <= 1 else "degraded"
            details = {"outcome": outcome or found, "data_digest": changes.get("digest", "abc")}
            if died:
                metrics |= {"nan_step": 7, "loss_nan_step": 90}
                details |= {
                    "nan_cause": "overflow",
                    "nan_phase": "forward",
                    "nan_tensor": "mm in a",
                }
            if speedup:
                metrics |= {"speedup": speedup, "samples_per_s": speedup, "seconds_to_target": 2}
                details["baseline"] = "fp32 hwoptim strict 1e-08"
            curves = {"step": [0, 200][: 2 - died], "held_out_loss": [4, loss][: 2 - died]}
            provenance = "measured" if speedup else "emulated"
            own = axes | {"lr": lr, "seed": seed}
            records.append(
                made_up("convergence", own, metrics, provenance, details=details, curves=curves)
            )
    return records


FP32 = runs("fp32", 1.0, (0, 0, 0))


@pytest.fixture
def advice(cli, tmp_path):
    def advise(*records, **options):
        write_run(tmp_path / "runs", [record for some in records for record in some], **options)
        finished = cli("advise", "runs")
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    return advise


def test_the_fastest_match_wins_and_each_faster_one_has_its_reason(advice):
    text = advice(
        FP32,
        runs("fp16", 5, (0, math.nan, 0)),
        runs("fp16-autocast", 4, (300, 300, 300), outcome="diverged"),
        runs("bf16", 3, (7, 8, 6), metrics={"lost_updates_pct": 40}),
        runs("fp16-kahan", 2.5, (-50, -51, -52)),
        runs("bf16-kahan", 2),
        runs("bf16-master", 1.5),
        runs("fp64", 0.5, (9, 9, 9)),
    )
    assert "Use bf16-kahan hwoptim: 2.00x (2.00–2.00) the speed of fp32 hwoptim." in text
    for reason in (
        "non-finite in 1 of 3 seeds at lr 0.003: overflow at step 7 (forward: mm in a), "
        "and in the loss at step 90",
        "diverged without a NaN in 3 of 3 seeds",
        "7.0% above fp32's; rounding loses 40% of the updates",
        "51.0% below fp32's",
        "up to 71% of runs",
        "weight_update='kahan', state_dtype=torch.float32)",
    ):
        assert reason in text
    assert "fp64" not in text
    assert "bf16-master" not in text


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (runs("bf16", 2, (0, 0)), "it has 2 seeds at lr 0.003, and needs 3"),
        (runs("bf16", 2, rates=RATES[:1]), "it ran at 1 learning rate"),
        (runs("bf16", 2, (-3, 0, 2)), "2 of 3 seeds at lr 0.003 miss the margin"),
        # t(0.95, 2) = 2.92, and the standard error is 0.9 / sqrt(3).
        (runs("bf16", 2, (-0.9, 0, 0.9)), "at lr 0.003 its loss may differ by +0.0% ± 1.5%"),
        (runs("bf16", 2, metrics={"control_loss": 2.99}), "fp32 itself learns nothing"),
    ],
)
def test_thin_evidence_recommends_nothing(advice, fast, reason):
    text = advice(FP32, fast)
    assert "Stay with fp32 hwoptim" in text
    assert f"Not enough evidence: {reason}" in text


def test_a_loss_at_the_low_rate_alone_rejects(advice):
    text = advice(
        FP32, runs("bf16", 2, rates=RATES[:1]), runs("bf16", 2, (9, 9, 9), rates=RATES[1:])
    )
    assert "Rejected: degraded in 3 of 3 seeds at lr 0.0003" in text


def test_emulated_and_disturbed_runs_have_no_speed(advice):
    emulated = runs("bf16", None, (0.1, 0.2, 0.1), mode="reduced", metrics={"speedup": 9})
    text = advice(FP32, emulated, runs("fp16-master", 8, metrics={"cpu_wait_pct": 30}))
    assert "Stay with fp32 hwoptim" in text
    assert "bf16 hwoptim: safe in emulation" in text
    assert "It gains nothing on this device" in text


@pytest.mark.parametrize(
    ("excesses", "answer"),
    [
        ((0, 0.1, -0.1), "the switch has no effect"),
        ((0.1, 0.2, 0.1), "safe: no run's loss is more than 0.20% from fp32's. It gains: 1.20x"),
        ((0, 0, math.nan), "not safe: non-finite in 1 of 3"),
    ],
)
def test_the_answer_on_a_real_reduction_switch(advice, excesses, answer):
    reduced = runs("bf16", 2.4, excesses, mode="reduced", metrics={"mode_speedup": 1.2})
    text = advice(FP32, runs("bf16", 2), reduced, spec="cuda:0")
    assert f"- bf16 hwoptim: {answer}" in text
    assert "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction" in text


@pytest.mark.parametrize(
    ("excesses", "gain", "advised"),
    [((0, 0.1, -0.1), 1.0, False), ((0, 0.1, -0.1), 1.2, True), ((0.1, 0.2, 0.1), 1.0, True)],
    ids=["idle", "same-bits-but-faster", "other-bits"],
)
def test_a_switch_that_does_nothing_is_not_advised(advice, excesses, gain, advised):
    reduced = runs("bf16", 2.01, excesses, mode="reduced", metrics={"mode_speedup": gain})
    text = advice(FP32, runs("bf16", 2), reduced, spec="cuda:0")
    assert f"Use bf16 hwoptim{' reduced' * advised}: " in text
    assert ("Rejected: the switch has no effect" in text) != advised


@pytest.mark.parametrize(
    ("gemm", "step", "answer"),
    [(11, 3, "keeps 20% of its gain"), (11, 0.9, "keeps none"), (0.3, 0.4, "has no GEMM speed-up")],
)
def test_the_share_of_the_gemm_speedup_that_survives(advice, gemm, step, answer):
    peak = made_up("peak_gemm", {"precision": "fp16"}, {"speedup": gemm})
    text = advice(FP32, runs("fp16", 9, [math.nan] * 3), runs("fp16-master", step), [peak])
    assert f"- fp16 {answer}" in text


@pytest.mark.parametrize(
    ("digest", "said"), [("abc", "Use bf16 hwoptim"), ("xyz", "gru adamw (data xyz)")]
)
def test_later_seeds_add_to_earlier_ones_on_the_same_data(advice, digest, said):
    assert "Not enough evidence: for bf16" in advice(
        runs("fp32", 1.0, (0, 0)), runs("bf16", 2, (0, 0))
    )
    later = (
        runs(*kind, (0,), first_seed=2, digest=digest) for kind in (("fp32", 1.0), ("bf16", 2))
    )
    text = advice(*later, run_id="run-2", day=2)
    assert said in text
    assert ("Use bf16" in text) == (digest == "abc")


def test_a_narrower_run_erases_no_evidence(advice):
    advice(FP32, runs("bf16", 2))
    assert "Use bf16" in advice(runs("fp32", 1.0, (0, 0)), run_id="run-2", day=2)


@pytest.mark.parametrize(
    "damage",
    [{"curves": {}}, {"metrics": {}}, {"curves": {"step": [0], "held_out_loss": [math.nan]}}],
)
def test_damaged_records_give_no_traceback(advice, damage, tmp_path):
    damaged = [replace(record, **damage) for record in runs("bf16", 2, [math.nan], mode="reduced")]
    assert "Stay with fp32" in advice(FP32, damaged)
    frames = figure_frames(latest_by_device(read_runs([tmp_path / "runs"])))
    assert len(loss_curves(frames["training"]).axes) == 2


def test_a_device_without_training_runs_is_told_what_to_run(advice):
    assert "hwbench run convergence" in advice([made_up("peak_gemm", {"precision": "fp16"}, {})])


@pytest.mark.parametrize(("events", "trials"), [(0, 3), (1, 3), (3, 3), (0, 36), (7, 20)])
def test_the_binomial_interval_is_the_exact_one(events, trials):
    wanted = binomtest(events, trials).proportion_ci(method="exact")
    assert binomial_interval_pct(events, trials) == pytest.approx([100 * end for end in wanted])


def test_incidence_is_exported_shown_and_drawn(cli, tmp_path):
    path = write_run(tmp_path, [*FP32, *runs("fp16", 5, (0, math.nan, 0)), *runs("bf16", None)])
    cases = hwbench.load(path).groupby("recipe")["nan_pct"].max()
    assert cases.to_dict() == pytest.approx({"fp32": 0, "fp16": 100 / 3, "bf16": 0})
    (row, _) = (line for line in cli("show", path).stdout.splitlines() if " 1/3 " in line)
    assert "2 matches, 1 non-finite" in row
    assert "1–91%" in row
    assert cli("plot", path, "--out", "plots", "--format", "svg").returncode == 0
    drawn = {plot.stem for plot in (tmp_path / "plots").iterdir()}
    assert drawn == {"loss-curves", "nan-incidence", "time-to-target"}
