"""What the charts show when a run varies every axis."""

from dataclasses import replace

import pytest

from hwbench.analysis.charts import charts_of
from hwbench.analysis.latest import latest_by_device
from hwbench.store.folders import read_runs
from hwdash.chart_figures import chart_figures
from hwdash.looks import COLOURS, with_looks
from tests.page.fleet import hardware, products, steps, timed, training, with_metrics, write_night
from tests.synthetic import made_up


def charts_in(folder, name):
    charts = with_looks(charts_of(latest_by_device(read_runs([folder])), "plot"))
    return [chart for chart in charts if chart["name"] == name]


@pytest.fixture
def charts(tmp_path):
    def charts(name, records):
        write_night(tmp_path, "A", list(records))
        return charts_in(tmp_path, name)

    return charts


def varied(record, **axes):
    return replace(record, axes=record.axes | axes)


def test_a_roof_is_the_cards_ceiling_and_its_band_spans_the_undisturbed_probes(charts):
    slow_kernel = timed("bandwidth", {"impl": "triad", "cache": "cold"}, 9, {"gb_per_s": 20})
    low, high, disturbed, *_ = steps(1)
    probed = [
        with_metrics(low, ceiling_gb_per_s=45),
        with_metrics(high, ceiling_gb_per_s=60),
        with_metrics(disturbed, ceiling_gb_per_s=5, cpu_wait_pct=50),
        with_metrics(next(products(1)), ceiling_tflop_per_s=0.3),
    ]
    fp32, *_ = charts("roofline", [*hardware(1), slow_kernel, *probed])
    first, *_, last = fp32["series"][0]["points"]
    ends = "low", "y", "high"
    assert [1e3 * first[end] / first["x"] for end in ends] == pytest.approx([45, 50, 60])
    assert [last[end] for end in ends] == [0.25, 0.25, 0.3]


def test_a_step_on_16_bit_weights_stands_under_the_roof_of_fp32(charts):
    panels = {each["part"]: each for each in charts("roofline", [*hardware(1), *steps(1)])}
    assert [len(panels[name]["series"]) for name in ("fp16", "bf16")] == [1, 1]
    labels = [point["label"] for own in panels["fp32"]["series"][1:] for point in own["points"]]
    assert {"adamw gpt2 fp32", "adamw gpt2 bf16"} <= set(labels)


def test_only_the_longest_load_in_each_precision_is_drawn(charts):
    *_, load = hardware(1)
    loads = [
        replace(
            varied(load, precision=precision, seconds=seconds),
            curves={"seconds": [1, seconds], "tflop_per_s": [0.2, 0.2]},
        )
        for precision, seconds in [("fp32", 3), ("fp32", 60), ("fp32", 15), ("fp16", 15)]
    ]
    (chart,) = charts("sustained", loads)
    drawn = {own["name"]: [point["x"] for point in own["points"]] for own in chart["series"]}
    assert drawn == {"fp32": [1, 60], "fp16": [1, 15]}


def test_tf32_keeps_its_colour_in_products(charts):
    ((_, figure),) = chart_figures(charts("gemm", [varied(next(products(1)), mode="tf32")]))
    (line,) = (line for line in figure.axes[0].lines if "tf32" in line.get_label())
    assert line.get_color() == COLOURS["tf32"]


def test_of_many_configurations_a_few_are_drawn_each_in_its_own_colour(charts):
    others = [varied(next(training(1)), recipe="bf16-kahan", eps=10.0**-n) for n in range(1, 21)]
    ((_, figure),) = chart_figures(charts("loss-curves", [*others, *training(1)]))
    panel = figure.axes[0]
    colours = {line.get_label(): line.get_color() for line in panel.get_legend_handles_labels()[0]}
    assert {"fp32 hwoptim", "bf16-autocast hwoptim", "fp16 hwoptim: NaN"} < colours.keys()
    assert len({*colours.values()} - {colours["guessing by frequency"]}) == 5
    assert "5 of 23 configurations" in panel.get_title().replace("\n", " ")


def test_runs_whose_steps_were_not_timed_get_no_chart_of_times(charts, tmp_path):
    records = list(training(1))
    for record in records:
        record.metrics.pop("seconds_to_target", None)
    assert charts("loss-curves", records)
    assert not charts_in(tmp_path, "time-to-target")


def test_many_models_go_on_in_another_panel_and_none_is_split_or_lost(charts):
    axes = {"optimizer": "adamw", "state_dtype": "param", "impl": "hwoptim"}
    cases = [(f"model-{n}", dtype) for dtype in ("fp32", "fp16", "bf16") for n in range(13)]
    records = (
        made_up("optimizer", axes | {"shapes": shapes, "dtype": dtype}, {"speedup": 2.0})
        for shapes, dtype in cases
    )
    first, second = (
        [tuple(label.get_text().split(",")[0].split()[1:]) for label in panel.get_yticklabels()]
        for _, figure in chart_figures(charts("speedup", records))
        for panel in figure.axes
    )
    assert {shapes for shapes, _ in second} == {"model-12"}
    assert sorted(first + second) == sorted(cases)


def test_many_tasks_go_on_over_sheets(charts):
    records = (varied(next(training(1)), workload=f"task-{n}") for n in range(13))
    figures = chart_figures(charts("loss-curves", records))
    assert [len(figure.axes) for _, figure in figures] == [12, 1]
