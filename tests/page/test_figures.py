"""What the figures show when a run varies every axis."""

from dataclasses import replace

import pytest

from hwbench.analysis.figure_data import figure_frames
from hwbench.analysis.latest import latest_by_device
from hwbench.store.folders import read_runs
from hwdash.colours import COLOURS
from hwdash.gemm_figure import speed_against_error
from hwdash.optimizer_figures import optimizer_figures
from hwdash.training_figures import loss_curves, training_figures
from tests.page.fleet import hardware, products, steps, timed, training, with_metrics, write_night
from tests.synthetic import made_up


@pytest.fixture
def frames_of(tmp_path):
    def frames_of(records):
        write_night(tmp_path, "A", list(records))
        return figure_frames(latest_by_device(read_runs([tmp_path])))

    return frames_of


def varied(record, **axes):
    return replace(record, axes=record.axes | axes)


def test_a_roof_is_the_cards_ceiling_and_its_band_spans_the_undisturbed_probes(frames_of):
    slow_kernel = timed("bandwidth", {"impl": "triad", "cache": "cold"}, 9, {"gb_per_s": 20})
    low, high, disturbed, *_ = steps(1)
    probed = [
        with_metrics(low, ceiling_gb_per_s=45),
        with_metrics(high, ceiling_gb_per_s=60),
        with_metrics(disturbed, ceiling_gb_per_s=5, cpu_wait_pct=50),
        with_metrics(next(products(1)), ceiling_tflop_per_s=0.3),
    ]
    rows = frames_of([*hardware(1), slow_kernel, *probed])["roofline"]
    (roof,) = rows.query("kind == 'roof' and precision == 'fp32'").to_dict("records")
    for rate, wanted in {"gb_per_s": [45, 50, 60], "tflop_per_s": [0.25, 0.25, 0.3]}.items():
        assert [roof[end + rate] for end in ("low_", "", "high_")] == wanted


def test_only_the_longest_load_in_each_precision_is_drawn(frames_of):
    *_, load = hardware(1)
    loads = [
        replace(
            varied(load, precision=precision, seconds=seconds),
            curves={"seconds": [1, seconds], "tflop_per_s": [0.2, 0.2]},
        )
        for precision, seconds in [("fp32", 3), ("fp32", 60), ("fp32", 15), ("fp16", 15)]
    ]
    drawn = frames_of(loads)["paces"].groupby("precision")["seconds"].agg(list)
    assert drawn.to_dict() == {"fp32": [1, 60], "fp16": [1, 15]}


def test_tf32_keeps_its_colour_in_products(frames_of):
    figure = speed_against_error(frames_of([varied(next(products(1)), mode="tf32")])["gemm"])
    (line,) = (line for line in figure.axes[0].lines if "tf32" in line.get_label())
    assert line.get_color() == COLOURS["tf32"]


def test_of_many_configurations_a_few_are_drawn_each_in_its_own_colour(frames_of):
    others = [varied(next(training(1)), recipe="bf16-kahan", eps=10.0**-n) for n in range(1, 21)]
    panel = loss_curves(frames_of([*others, *training(1)])["training"]).axes[0]
    colours = {line.get_label(): line.get_color() for line in panel.get_legend_handles_labels()[0]}
    assert {"fp32 hwoptim", "bf16-autocast hwoptim", "fp16 hwoptim: NaN"} < colours.keys()
    assert len({*colours.values()} - {colours["guessing by frequency"]}) == 5
    assert "5 of 23 configurations" in panel.get_title()


def test_runs_whose_steps_were_not_timed_get_no_plot_of_times(frames_of):
    records = list(training(1))
    for record in records:
        record.metrics.pop("seconds_to_target", None)
    assert [*dict(training_figures(frames_of(records)["training"]))] == [
        "loss-curves",
        "nan-incidence",
    ]


def test_many_models_go_on_over_pages_and_none_is_split_or_lost(frames_of):
    axes = {"optimizer": "adamw", "state_dtype": "param", "impl": "hwoptim"}
    cases = [(f"model-{n}", dtype) for dtype in ("fp32", "fp16", "bf16") for n in range(13)]
    frames = frames_of(
        made_up("optimizer", axes | {"shapes": shapes, "dtype": dtype}, {"speedup": 2.0})
        for shapes, dtype in cases
    )
    pages = {
        name: [tuple(label.get_text().split(",")[0].split()[1:]) for label in labels]
        for name, figure in optimizer_figures(frames["steps"])
        for labels in [figure.axes[0].get_yticklabels()]
    }
    assert list(pages) == ["speedup", "speedup-2"]
    assert {shapes for shapes, _ in pages["speedup-2"]} == {"model-12"}
    assert sorted(pages["speedup"] + pages["speedup-2"]) == sorted(cases)


def test_many_tasks_go_on_over_pages(frames_of):
    frames = frames_of(varied(next(training(1)), workload=f"task-{n}") for n in range(5))
    figures = dict(training_figures(frames["training"]))
    assert [len(figures[name].axes) for name in ("loss-curves", "loss-curves-2")] == [4, 1]
