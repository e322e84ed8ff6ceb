"""What `advise` concludes from made-up runs."""

import math
from dataclasses import replace

import pytest
from scipy.stats import binomtest

import hwbench
from hwdash.chart_figures import chart_figures
from hwsuites.convergence.report.trials import binomial_interval_pct
from tests.page.fleet import with_metrics
from tests.page.test_figures import charts_in
from tests.synthetic import made_up, write_run
from tests.training.made_up import FP32, RATES, runs, tried, wide_step


@pytest.fixture
def advice(cli, tmp_path):
    def advise(*records, **options):
        write_run(tmp_path / "runs", [record for some in records for record in some], **options)
        finished = cli("advise", "runs", "--details")
        assert finished.returncode == 0, finished.stderr
        return " ".join(finished.stdout.split())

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
    assert "Use bf16 weights with Kahan summation + hwoptim's AdamW: 2.00x as fast as fp32" in text
    assert "2.00x as fast as fp32 on a toy GRU" in text
    for reason in (
        "non-finite in 1 of 3 seeds at lr 0.003: overflow at step 7 (forward: mm in a), "
        "and in the loss at step 90",
        "diverged without a NaN in 3 of 3 seeds",
        "7.0% above fp32's; rounding loses 40% of the updates",
        "51.0% below fp32's",
        "weight_update='kahan', state_dtype=torch.float32",
    ):
        assert reason in text
    assert text.count("up to 71% of such runs") == 1


@pytest.mark.parametrize("status", ["crashed", "oom"])
def test_a_seed_that_went_nan_counts_until_a_repeat_of_it_ends_well(advice, status):
    first = runs("fp16", 5, (0, 0, 0, math.nan))
    assert "Use fp32" in advice(FP32, first)
    repeats = runs("fp16", 5, (0,), first_seed=3)
    lost = [replace(r, status=status, reason="killed", metrics={}, curves={}) for r in repeats]
    text = advice(lost, run_id="run-2", day=2)
    assert "Use fp32" in text
    assert "non-finite in 1 of 4 seeds" in text
    assert "Use pure fp16" in advice(repeats, run_id="run-3", day=3)


STOCK_FP32 = tried("fp32", 1)


def use_line(text):
    return text.partition(" Use ")[2].partition(" import torch")[0]


@pytest.mark.parametrize(
    ("rivals", "advised"),
    [
        ([tried("fp32", 1.01, "hwoptim")], "fp32 + torch's fused AdamW. No safe option"),
        ([tried("bf16-autocast", 1.3, spread=0.3)], "fp32 + torch's fused AdamW. No safe option"),
        (
            [tried("bf16-stochastic", 2.04, "hwoptim"), tried("bf16-autocast", 2)],
            "bf16 autocast + torch's fused AdamW: 2.00x as fast as fp32 (1.94–2.06)",
        ),
        (
            [tried("fp16-autocast-scaled", 2.04), tried("bf16-autocast", 2)],
            "bf16 autocast + torch's fused AdamW",
        ),
        (
            [tried("bf16-stochastic", 2.5, "hwoptim"), tried("bf16-autocast", 2)],
            "bf16 weights with stochastic rounding + hwoptim's AdamW: 2.50x",
        ),
    ],
    ids=["too-small", "too-noisy", "stock", "simpler", "clear-win"],
)
def test_a_tie_goes_to_stock_torch_and_the_simpler_recipe(advice, rivals, advised):
    assert use_line(advice(STOCK_FP32, *rivals)).startswith(advised)


def test_among_recipes_of_equal_speed_the_leaner_one_is_named(advice):
    lean = tried("bf16-stochastic", 2.02, "hwoptim", memory=50e6)
    text = advice(STOCK_FP32, tried("bf16-autocast", 2, memory=90e6), lean)
    assert use_line(text).endswith("10% less memory. Its loss was checked only on a toy model.")
    offer = text.partition("2.02x fp32's speed (a tie), 50% less memory")[2].partition("How sure")[
        0
    ]
    assert "model.to(torch.bfloat16)" in offer
    assert "weight_update='stochastic'" in offer
    assert "autocast" not in offer


def test_speed_comes_from_the_wide_step_and_each_model_is_named(advice):
    text = advice(STOCK_FP32, tried("bf16-autocast", 3))
    assert "3.00x as fast as fp32 (" in text
    assert (
        "Speed: measured on whole training steps of one GPT-2 block (768 wide, 7.58M parameters"
        in text
    )
    assert "Convergence: shown only on a toy GRU, 3 seeds × 2 learning rates, 200 steps." in text
    assert "A real model may differ" in text


def test_a_step_that_was_too_slow_to_time_is_owned_up_to(advice):
    *trained, step = tried("bf16-autocast", 3)
    skipped = replace(step, status="skipped", reason="raise max_call_s to run it", metrics={})
    text = advice(STOCK_FP32, trained, [skipped])
    assert use_line(text).startswith("fp32 + ")
    assert "Steps in bf16 were skipped, as their matmuls are so slow." in text
    assert "not shown to be faster: bf16 autocast." in text


def changed(records, **axes):
    """The same figures, for another workload or network."""
    return [
        replace(record, axes=moved.axes, group=moved.group)
        for record in records
        for moved in [made_up(record.benchmark, record.axes | axes, {})]
    ]


@pytest.mark.parametrize("how", ["crashed", "disturbed"])
def test_a_rival_without_a_usable_time_is_not_said_to_have_lost(advice, how):
    *trained, step = tried("bf16-autocast", 1.2, spread=0.3)
    spoilt = {
        "crashed": replace(step, status="crashed", reason="signal 11", metrics={}),
        "disturbed": with_metrics(step, other_processes=1),
    }[how]
    text = advice(STOCK_FP32, trained, [spoilt])
    assert use_line(text).endswith("a safe option that may be faster has no usable time.")
    assert "its timing failed or was disturbed: bf16 autocast" in text
    assert "Next hwbench run Times the training steps again" in text


def test_a_lost_time_is_taken_again_by_the_suite_that_has_it(advice, cli, tmp_path):
    *trained, step = tried("bf16-autocast", 1.2, spread=0.3)
    advice(STOCK_FP32, trained, [with_metrics(step, other_processes=1)])
    (path,) = (tmp_path / "runs").glob("*.jsonl")
    path.write_text(path.read_text().replace('"hwbench","run"', '"hwbench","run","lean"'))
    assert "hwbench run lean\n" in cli("advise", "runs").stdout


@pytest.mark.parametrize(("status", "speed"), [("crashed", "4.00x"), ("oom", "2.00x")])
def test_the_widest_network_in_which_every_recipe_fits_gives_the_speed(advice, status, speed):
    narrow = [*STOCK_FP32, *tried("bf16-autocast", 2), *tried("fp16-autocast-scaled", 1.5)]
    steps = [wide_step("fp32", 1), wide_step("bf16-autocast", 4)]
    steps = [replace(step, details=step.details | {"weights": 1e9}) for step in steps]
    failed = replace(narrow[-1], status=status, reason="it died", metrics={}, details={})
    text = advice(narrow, changed([*steps, failed], network="gpt2-small"))
    assert f"{speed} as fast as fp32" in use_line(text)


def test_a_gain_on_one_toy_is_given_with_the_loss_on_another(advice):
    transformer = changed([*FP32, *runs("bf16-kahan", 1.2)], workload="transformer")
    text = use_line(advice(FP32, runs("bf16-kahan", 0.75), transformer))
    assert "1.20x as fast as fp32 on a toy transformer (1.20–1.20) but 0.75x on a toy GRU" in text


@pytest.mark.parametrize(("excesses", "is_advised"), [((-0.9, 0, 0.9), False), ((0, 0), True)])
def test_scatter_on_another_model_counts_but_a_lack_of_seeds_does_not(advice, excesses, is_advised):
    other = changed([*FP32, *runs("bf16", 2, excesses)], workload="transformer")
    assert use_line(advice(FP32, runs("bf16", 2), other)).startswith("pure bf16") == is_advised


def test_the_seeds_are_those_of_the_rate_that_has_fewest(advice):
    more = [
        runs(*kind, (0, 0), first_seed=3, rates=RATES[:1]) for kind in (("fp32", 1), ("bf16", 2))
    ]
    assert "3 seeds × 2 learning rates" in advice(FP32, runs("bf16", 2), *more)


def test_a_kernel_that_met_no_rival_in_fp32_says_so(advice):
    text = use_line(advice(FP32, runs("bf16", 2, (7, 8, 9))))
    assert text.endswith("is shown to be safe. No other kernel was tried in fp32.")


def test_a_lone_kernel_is_not_said_to_have_won(advice):
    assert use_line(advice(STOCK_FP32)).endswith("Nothing else was tried.")


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (runs("bf16", 2, (0, 0)), "it has 2 seeds at lr 0.003, and needs 3"),
        (runs("bf16", 2, rates=RATES[:1]), "it ran at 1 learning rate"),
        (runs("bf16", 2, (-3, 0, 2)), "2 of 3 seeds at lr 0.003 are over 1% from fp32's loss"),
        # t(0.95, 2) = 2.92, and the standard error is 0.9 / sqrt(3).
        (runs("bf16", 2, (-0.9, 0, 0.9)), "at lr 0.003 its loss may differ by +0.0% ± 1.5%"),
        (runs("bf16", 2, metrics={"control_loss": 2.99}), "fp32 itself learns nothing"),
    ],
)
def test_thin_evidence_recommends_nothing(advice, fast, reason):
    text = advice(FP32, fast)
    assert "Use fp32 + hwoptim's AdamW" in text
    assert f"Not enough evidence: {reason}" in text


def test_a_loss_at_the_low_rate_alone_rejects(advice):
    text = advice(
        FP32, runs("bf16", 2, rates=RATES[:1]), runs("bf16", 2, (9, 9, 9), rates=RATES[1:])
    )
    assert "Rejected: degraded in 3 of 3 seeds at lr 0.0003" in text


@pytest.mark.parametrize(
    ("autocast", "stochastic", "spread", "advised"),
    [
        (2.92, 3.07, 0.03, "bf16 weights with stochastic rounding + hwoptim's AdamW"),
        (2.92, 2.95, 0.03, "bf16 autocast + torch's fused AdamW"),
        (1.6, 0.9, 0.5, "bf16 autocast + torch's fused AdamW"),
    ],
)
def test_a_busy_machine_names_what_is_safe_and_probably_faster(
    advice, autocast, stochastic, spread, advised
):
    """The toy's steps were not disturbed, and show no gain."""
    every = [
        tried("fp32", 1),
        tried("bf16-autocast", autocast, spread=spread),
        tried("bf16-stochastic", stochastic, "hwoptim", spread=spread),
        tried("bf16", 4, excesses=(7, 8, 9)),
    ]
    text = advice(*([*trained, with_metrics(step, cpu_wait_pct=50)] for *trained, step in every))
    assert use_line(text).startswith(f"{advised}: safe, and probably faster (")
    assert "Next hwbench run Times the training steps again" in text


@pytest.mark.parametrize(
    ("details", "advised"),
    [({}, "fp32 + torch's fused AdamW, for now"), ({"ratio_threads": 1}, "fp32 + hwoptim's AdamW")],
)
def test_a_small_disturbed_gain_counts_only_from_free_cores(advice, details, advised):
    text = advice(
        *(
            [*trained, with_metrics(replace(step, details=step.details | details), cpu_wait_pct=50)]
            for *trained, step in (tried("fp32", 1), tried("fp32", 1.2, "hwoptim"))
        )
    )
    assert use_line(text).startswith(advised)


def test_an_emulated_run_has_no_speed_and_a_disturbed_one_only_a_probable_one(advice):
    emulated = runs("bf16", None, (0.1, 0.2, 0.1), mode="reduced", metrics={"speedup": 9})
    text = advice(FP32, emulated, runs("fp16-master", 8, metrics={"cpu_wait_pct": 30}))
    assert "master copy + hwoptim's AdamW: safe, and probably faster (8.00x as fast" in text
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


@pytest.mark.parametrize(("speed", "mode"), [(2.01, "reduced"), (1.5, "strict")])
def test_the_reduction_switch_stays_at_torchs_default_unless_that_is_slower(advice, speed, mode):
    reduced = runs("bf16", speed, mode="reduced", metrics={"mode_speedup": speed / 2})
    text = advice(FP32, runs("bf16", 2), reduced, spec="cuda:0")
    assert f"allow_bf16_reduced_precision_reduction = {mode == 'reduced'}" in text


@pytest.mark.parametrize(
    ("gemm", "step", "answer"),
    [(11, 3, "keeps 20% of its gain"), (11, 0.9, "keeps none"), (0.3, 0.4, "has no GEMM speed-up")],
)
def test_the_share_of_the_gemm_speedup_that_survives(advice, gemm, step, answer):
    peak = made_up("peak_gemm", {"precision": "fp16"}, {"speedup": gemm})
    text = advice(FP32, runs("fp16", 9, [math.nan] * 3), runs("fp16-master", step), [peak])
    assert f"- fp16 {answer}" in text


@pytest.mark.parametrize(
    ("digest", "said"), [("abc", "Use pure bf16"), ("xyz", "Not enough evidence")]
)
def test_later_seeds_add_to_earlier_ones_on_the_same_data(advice, digest, said):
    assert "So far it has 2 seeds" in advice(runs("fp32", 1.0, (0, 0)), runs("bf16", 2, (0, 0)))
    later = (
        runs(*kind, (0,), first_seed=2, digest=digest) for kind in (("fp32", 1.0), ("bf16", 2))
    )
    text = advice(*later, run_id="run-2", day=2)
    assert said in text
    assert ("Use pure bf16" in text) == (digest == "abc")


def test_a_narrower_run_erases_no_evidence(advice):
    advice(FP32, runs("bf16", 2))
    assert "Use pure bf16" in advice(runs("fp32", 1.0, (0, 0)), run_id="run-2", day=2)


@pytest.mark.parametrize(
    "damage",
    [{"curves": {}}, {"metrics": {}}, {"curves": {"step": [0], "held_out_loss": [math.nan]}}],
)
def test_damaged_records_give_no_traceback(advice, damage, tmp_path):
    damaged = [replace(record, **damage) for record in runs("bf16", 2, [math.nan], mode="reduced")]
    assert "Use fp32" in advice(FP32, damaged)
    ((_, figure),) = chart_figures(charts_in(tmp_path / "runs", "loss-curves"))
    assert len(figure.axes) == 2


def test_a_device_without_training_runs_is_told_what_to_run(advice):
    assert "Next hwbench run Says what to train with" in advice(
        [made_up("peak_gemm", {"precision": "fp16"}, {})]
    )


@pytest.mark.parametrize(("events", "trials"), [(0, 3), (1, 3), (3, 3), (0, 36), (7, 20)])
def test_the_binomial_interval_is_the_exact_one(events, trials):
    wanted = binomtest(events, trials).proportion_ci(method="exact")
    assert binomial_interval_pct(events, trials) == pytest.approx([100 * end for end in wanted])


def test_incidence_is_exported_shown_and_drawn(cli, tmp_path):
    path = write_run(tmp_path, [*FP32, *runs("fp16", 5, (0, math.nan, 0)), *runs("bf16", None)])
    cases = hwbench.load(path).groupby("recipe")["nan_pct"].max()
    assert cases.to_dict() == pytest.approx({"fp32": 0, "fp16": 100 / 3, "bf16": 0})
    (row, _) = (
        line for line in cli("show", path, "--details").stdout.splitlines() if " 1/3 " in line
    )
    assert "2 matches, 1 non-finite" in row
    assert "1–91%" in row
    assert cli("plot", path, "--out", "plots", "--format", "svg").returncode == 0
    drawn = {plot.stem for plot in (tmp_path / "plots").iterdir()}
    assert drawn == {"loss-curves", "nan-incidence", "time-to-target"}


@pytest.mark.parametrize(("first_ms", "advised"), [(640, "stochastic"), (690, "autocast")])
def test_a_noisy_baseline_makes_no_tie_of_one_that_won_every_round(
    cli, tmp_path, first_ms, advised
):
    records = tried("fp32", 1.0, excesses=(0, 0, 0))
    for recipe, impl, speedup, times in [
        ("bf16-autocast", "torch-fused", 1.7, [680, 690, 690, 590, 550, 830]),
        ("bf16-stochastic", "hwoptim", 2.7, [first_ms, 460, 420, 420, 350, 450]),
    ]:
        *trained, step = tried(recipe, speedup, impl, spread=0.3)
        records += [*trained, replace(step, samples={"time_ms": times})]
    write_run(tmp_path / "runs", records)
    assert advised in cli("advise", "runs").stdout.splitlines()[1]
