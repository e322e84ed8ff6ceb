"""The plots of a user's times, and of a before and an after."""

import io
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from hwbench.cli import report
from hwbench.cli.report import write_comparison_plots, write_plots, write_report
from hwbench.store.schema import Metric
from hwbench.tracking.comparison import compare
from hwbench.tracking.gate import Change
from hwdash import chart_figures
from tests.pairing.made_up import pair, sampled
from tests.tracking.made_up import failed, night, write


def case(ms, benchmark="scan", fields=(), provenance="measured", **axes):
    """Its median is `ms`, in an interval from 0.9 to 1.2 times that."""
    times = {"median_ms": ms, "median_low_ms": 0.9 * ms, "median_high_ms": 1.2 * ms}
    metrics = {
        name: Metric(value, "ms", "lower" if name == "median_ms" else "neither", provenance)
        for name, value in times.items()
    }
    return replace(
        sampled([ms] * 8, benchmark=benchmark, axes=axes, **dict(fields)), metrics=metrics
    )


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved."""
    saved, save = [], chart_figures._png

    def note(figure, _dpi):
        saved.append(figure)
        return save(figure, 40)

    monkeypatch.setattr(chart_figures, "_png", note)
    monkeypatch.setattr(report, "usable_threads", lambda _: 1)
    return saved


def names(*paths, **options):
    folder = Path(paths[0]).parent / "plots"
    return [path.stem for path in write_plots(paths, folder, "png", **options)]


def labelled(panel):
    return {
        line.get_label(): list(line.get_ydata()) for line in panel.lines if line.get_in_layout()
    }


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def whiskers(panel, along):
    every = (ends for own in panel.collections for ends in getattr(own, "get_segments", list)())
    return sorted(tuple(ends[:, along].round(6)) for ends in every if (ends[0] != ends[1]).any())


def heading(figure):
    return "\n".join(text.get_text() for text in figure.texts)


def test_time_is_drawn_by_size_with_a_line_for_the_rest(tmp_path, figures):
    cases = [
        case(n / 10 * factor, n=n, heads=heads, impl="a")
        for n in (1000, 10, 100)
        for heads, factor in ((1, 1), (2, 3))
    ]
    assert names(write(tmp_path, night(1, *cases, failed(benchmark="scan")))) == ["time-scan"]
    (panel,) = figures[0].axes
    assert labelled(panel) == {"heads=1": [1, 10, 100], "heads=2": [3, 30, 300]}
    assert (panel.get_xlabel(), ticks(panel.xaxis)) == ("n", ["10", "100", "1,000"])
    assert whiskers(panel, 1)[:3] == [(0.9, 1.2), (2.7, 3.6), (9, 12)]
    assert ("in ms" in panel.get_ylabel(), "impl=a" in heading(figures[0])) == (True, True)


@pytest.mark.parametrize(
    "ascending",
    [
        ["512x512", "4096x1024", "1024x4096", "8192X1024"],
        ["900", "1KiB", "2k", "1M"],
        ["(3,)", "(2, 8)", "(2, 2, 8)"],
    ],
)
def test_sizes_may_be_text(tmp_path, figures, ascending):
    given = [*ascending[1:], ascending[0]]
    names(write(tmp_path, night(1, *(case(2 + ascending.index(s), shape=s) for s in given))))
    (panel,) = figures[0].axes
    assert ticks(panel.xaxis) == ascending
    assert labelled(panel) == {"scan": list(range(2, 2 + len(ascending)))}


@pytest.mark.parametrize(
    ("values", "rows"),
    [
        (["fp32", "bf16"], ["fp32", "bf16"]),
        ([False, True], ["v=False", "v=True"]),
        ([0, 0.1], ["v=0", "v=0.1"]),
        ([64], ["v=64"]),
    ],
)
def test_without_a_size_each_case_has_a_row(tmp_path, figures, values, rows):
    names(write(tmp_path, night(1, *(case(0.005, v=value) for value in values))))
    (panel,) = figures[0].axes
    assert (ticks(panel.yaxis), whiskers(panel, 0)) == (rows, [(4.5, 6)] * len(rows))
    assert "in µs" in panel.get_xlabel()


def test_cases_whose_labels_are_alike_keep_a_row_each(tmp_path, figures):
    cases = [case(2, u="a b", v="c"), case(3, u="a", v="b c"), case(4, u="d", v="e")]
    names(write(tmp_path, night(1, *cases)))
    (panel,) = figures[0].axes
    assert ticks(panel.yaxis) == ["a b c", "a b c", "d e"]
    assert panel.lines[0].get_xydata().tolist() == [[2, 0], [3, 1], [4, 2]]


def test_imported_parameters_are_axes_and_lone_tests_share_a_figure(tmp_path, figures):
    def imported(ms, benchmark, param=None, **details):
        axes = {"param": param} if param else {}
        return case(ms, benchmark, {"details": details}, "imported", **axes)

    run = night(
        1,
        *(imported(n * t, "BM_copy", f"{n}/threads:{t}") for n in (2, 8, 32) for t in (1, 2)),
        *(imported(n, "tests/a.py::test_sum", f"id{n}", param_n=n) for n in (4, 16)),
        imported(3, "test_one"),
        imported(4, "test_two"),
        suite="program",
    )
    run.header = replace(run.header, command=["hwbench", "import", "a.json"])
    wanted = ["time-BM_copy", "time-tests_a.py_test_sum", "time-program"]
    assert names(write(tmp_path, run)) == wanted
    copy, summed, lone = (figure.axes[0] for figure in figures)
    assert labelled(copy) == {"threads=1": [2, 8, 32], "threads=2": [4, 16, 64]}
    assert (ticks(summed.xaxis), ticks(lone.yaxis)) == (["4", "16"], ["test_one", "test_two"])


def sweep(slowdown=1.0):
    return [case(10, n=1), case(20 * slowdown, n=2)]


@pytest.mark.parametrize("given", ["a folder", "its files", "its files reversed"])
def test_a_pair_is_drawn_as_before_and_after(tmp_path, figures, given):
    write(tmp_path / "runs", *pair(sweep(), sweep(1.5), "new", day=5))
    files = sorted((tmp_path / "runs").iterdir(), reverse="reversed" in given)
    write(tmp_path / "runs", *pair(sweep(), sweep(3), "older"))
    assert names(*files if "files" in given else [tmp_path / "runs"], threshold=7) == [
        "change-scan"
    ]
    times, changes = figures[0].axes
    assert [list(line.get_ydata()) for line in times.lines[:2]] == [[10, 20], [10, 30]]
    assert list(changes.lines[0].get_ydata()) == pytest.approx([0, 50])
    assert labelled(changes)["regression"] == pytest.approx([50])
    assert labelled(changes)["threshold, +7%"] == [7, 7]


def test_a_run_after_the_pair_is_drawn_too(tmp_path):
    write(tmp_path / "runs", *pair(sweep(), sweep(2)), night(9, *sweep()))
    assert names(tmp_path / "runs") == ["time-scan", "change-scan"]


@pytest.mark.parametrize(
    ("second", "wanted"),
    [
        (night(2, *sweep(4)), ["change-scan"]),
        (night(2, *sweep(), device="Other GPU"), ["time-scan", "time-scan-2"]),
        (night(1, *sweep(), card="1"), ["time-scan", "time-scan-2"]),
        (night(2, case(1, "other", n=1)), ["time-scan", "time-other"]),
        (night(1, *sweep()), ["time-scan"]),
    ],
)
def test_two_paths_are_compared_only_if_they_are_a_before_and_an_after(
    tmp_path, figures, second, wanted
):
    write(tmp_path / "a", night(1, *sweep()))
    write(tmp_path / "b", second)
    assert names(tmp_path / "a", tmp_path / "b") == wanted
    if wanted == ["change-scan"]:
        assert list(figures[0].axes[1].lines[0].get_ydata()) == pytest.approx([0, 300])


def test_the_conclusion_is_that_of_the_comparison_whatever_the_medians_say(tmp_path, figures):
    ours = {"built_in": "gemm"}
    base, new = pair(*[[case(10, "gemm", ours, n=n) for n in (1, 2)]] * 2)
    common = {"device": "", "metric": "median_ms", "before": 1, "after": 1, "threshold_percent": 4}
    slower = {"percent": 12, "interval": (8, 17), "verdict": "slower", "regression": True}
    changes = [
        Change(case="gemm n=1", **slower, **common),
        Change(case="gemm n=2", percent=-1, interval=(-9, 6), verdict="unsure", **common),
    ]
    comparison = replace(compare([base], [new], None), changes=changes)
    written = write_comparison_plots(base, new, comparison, tmp_path / "run.jsonl")
    assert written == [tmp_path / "run-change-gemm.png"]
    panel = figures[0].axes[1]
    assert ticks(panel.yaxis) == ["+12.0%, slower", "-1.0%, unsure"]
    assert whiskers(panel, 0) == [(-9, 6), (8, 17)]


def drawn_beside(folder, base, new):
    runs = pair(base, new)
    return write_comparison_plots(*runs, compare(runs[:1], runs[1:], 5), folder / "run.jsonl")


def test_a_case_of_one_side_shows_its_verdict(tmp_path, figures):
    broken = failed(benchmark="scan", axes={"n": 2})
    drawn_beside(tmp_path, sweep(), [case(10, n=1), broken, case(40, n=4)])
    times, changes = figures[0].axes
    before, after = (list(line.get_ydata()) for line in times.lines[:2])
    assert (before, after) == ([10, 20], [10, 40])
    assert [text.get_text() for text in changes.texts] == ["fails", "new"]


def test_of_200_cases_the_worst_are_on_the_one_page_and_no_labels_overlap(tmp_path, figures):
    def cases(slowdown):
        name = "a long name " * 30
        return [case(slowdown if n == 150 else 1, v=f"{name * (n % 3)}v{n}") for n in range(200)]

    assert len(drawn_beside(tmp_path, cases(1), cases(2))) == 1
    (figure,) = figures
    assert "40 of 200 cases" in heading(figure)
    assert ticks(figure.axes[0].yaxis)[0] == "v150"
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 40
    assert min(box.x0 for box in boxes) >= 0


def test_plot_has_every_line_on_some_page(tmp_path, figures):
    cases = [case(n, n=n, impl=f"v{line}") for line in range(8) for n in (1, 2)]
    assert names(write(tmp_path, night(1, *cases))) == ["time-scan", "time-scan-2"]
    lines = [label for figure in figures for label in labelled(figure.axes[0])]
    assert lines == [f"v{line}" for line in range(8)]


def test_users_text_stays_text_and_names_no_other_file(tmp_path):
    cases = [
        case(n, benchmark, n=n, impl=impl)
        for benchmark in ("../$\\frac{$", "..|$\\FRAC{$")
        for impl in ("_$x^$", "<b>\0")
        for n in (1, 2)
    ]
    written = write_plots([write(tmp_path, night(1, *cases))], tmp_path / "plots", "svg")
    assert [path.name for path in written] == ["time-.._frac_.svg", "time-.._FRAC_-2.svg"]
    assert ElementTree.parse(written[0]).getroot().tag.endswith("svg")
    assert "_$x^$" in written[0].read_text(encoding="utf-8")


def test_a_users_file_stays(tmp_path):
    (tmp_path / "run-change-scan.png").write_text("mine")
    with pytest.warns(UserWarning, match="stays"):
        (written,) = drawn_beside(tmp_path, sweep(), sweep())
    assert (tmp_path / "run-change-scan.png").read_text() == "mine"
    assert written.read_bytes().startswith(b"\x89PNG")


def test_a_png_has_the_pixels_that_matplotlib_would_save_with_its_own_ticks(tmp_path, monkeypatch):
    def saved(figure, dpi):
        figure.savefig(file := io.BytesIO(), format="png", dpi=dpi)
        return file.getvalue()

    runs = write(tmp_path, night(1, *(case(n, n=n, impl="a") for n in (1, 30, 1000))))
    monkeypatch.setattr(report, "_PRINT_DPI", 71)
    (ours,) = map(Image.open, write_plots([runs], tmp_path / "ours", "png"))
    monkeypatch.setattr(chart_figures, "_png", saved)
    monkeypatch.setattr(chart_figures, "_merge_minor_ticks", lambda *_: None)
    (theirs,) = map(Image.open, write_plots([runs], tmp_path / "theirs", "png"))
    with ours, theirs:
        assert (ours.size, ours.info["dpi"]) == (theirs.size, theirs.info["dpi"])
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.slow
def test_several_processes_draw_the_same_and_their_warnings_arrive(tmp_path, monkeypatch):
    names = "a", "b", "\N{CJK UNIFIED IDEOGRAPH-6F22}"
    runs = write(tmp_path, night(1, *(case(1, name, impl="a") for name in names)))
    drawn = []
    for count in (1, 2):
        monkeypatch.setattr(report, "usable_threads", lambda _, count=count: count)
        with pytest.warns(UserWarning, match="Glyph"):
            paths = write_plots([runs], tmp_path / str(count), "png")
        drawn.append({path.name: path.read_bytes() for path in paths})
    assert drawn[0] == drawn[1]
    assert len(drawn[0]) == 3


def test_without_matplotlib_only_the_plot_is_lost(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "hwdash.chart_figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.warns(UserWarning, match="pip install matplotlib"):
        assert drawn_beside(tmp_path, sweep(), sweep()) == []


def test_a_plain_run_leaves_its_plot(tmp_path):
    written = dict(write_report([night(1, *sweep())], tmp_path / "run.jsonl"))
    assert written["Plot"] == tmp_path / "run-time-scan.png"
