import math
import random
import shutil
from dataclasses import replace
from itertools import permutations

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from hwbench.store.schema import Commit, Metric
from hwbench.tracking import gate
from hwbench.tracking.comparison import compare
from hwbench.tracking.samples import normalised
from tests.output.test_run_files import GOLDEN
from tests.tracking.made_up import (
    bare,
    failed,
    measuring,
    night,
    strict_json,
    timed,
    trained,
    write,
)


def changes(before, after, threshold=None, **plan):
    """From a record or a list of them on each side."""
    old, new = (side if isinstance(side, list) else [side] for side in (before, after))
    return compare([night(1, *old)], [night(2, *new, **plan)], threshold).changes


def verdicts(before, after, **options):
    return [(change.verdict, change.regression) for change in changes(before, after, **options)]


@pytest.fixture
def compared(cli, tmp_path):
    def call(base, new, *options):
        return cli("compare", write(tmp_path / "a", base), write(tmp_path / "b", new), *options)

    return call


@pytest.mark.parametrize(
    ("slowdown", "machine", "verdict"),
    [
        (1, 1, "no slower"),
        (1.1, 1, "slower"),
        (1.1, 0.9, "slower"),
        (0.8, 1, "faster"),
        (1.04, 1, "inconclusive"),
        (1, 1.3, "control slower too"),
        (1.5, 1.3, "slower"),
    ],
)
def test_a_kernel_is_judged_by_its_ratio_to_the_control(slowdown, machine, verdict):
    (change,) = changes(timed(), timed(slowdown, machine))
    assert (change.verdict, change.regression) == (verdict, verdict == "slower")
    assert change.percent == pytest.approx(100 * (slowdown - 1), abs=1e-9)
    assert change.control_percent == pytest.approx(100 * (machine - 1), abs=1e-9)
    assert change.interval[0] < change.percent < change.interval[1]


def test_a_slowdown_of_everything_is_reported_as_such(compared):
    base, new = (
        night(day, *(timed(1, machine, name) for name in "ab"), bare(5 * machine, name="c"))
        for day, machine in ((1, 1), (2, 1.5))
    )
    finished = compared(base, new)
    assert "Everything is slower, control included, by about 50%" in finished.stdout
    assert "2 slower with the machine and 1 inconclusive" in finished.stdout
    # The controls of the others do not vouch for the case that has none.
    assert finished.returncode == 2


def test_the_interval_is_welchs_with_bonferronis_correction():
    noise = random.Random(0)
    old, new = ([noise.gauss(0, spread) for _ in range(n)] for spread, n in ((1, 5), (3, 8)))
    parts = [gate.Variance(stats.sem(side) ** 2, len(side) - 1) for side in (old, new)]
    found = gate.shift_with_interval(stats.tmean(new) - stats.tmean(old), parts, tests=10)
    wanted = stats.ttest_ind(new, old, equal_var=False).confidence_interval(0.995)
    assert found[1:] == pytest.approx(wanted)


def test_many_cases_raise_no_more_alarms_than_a_few():
    noise = random.Random(0)
    runs = [night(day, *(timed(name=n, noise=noise) for n in range(40))) for day in range(6)]
    alarms = [compare([a], [b], threshold=0).regressed for a, b in permutations(runs, 2)]
    assert sum(alarms) <= 0.05 * len(alarms)


def test_without_a_control_it_takes_a_large_change_or_several_runs():
    assert verdicts(bare(10), bare(11.5)) == [("inconclusive", False)]
    assert verdicts(bare(10), bare(20)) == [("slower", True)]
    base = [night(day, bare(10 + day / 100), commit="old") for day in range(8)]
    new = [night(day, bare(11.4 + day / 100), commit="new") for day in range(10, 18)]
    assert compare(base, new, None).regressed
    scattered = [
        night(day, bare(11.5 * 1.5 ** (day % 3 - 1)), commit="new") for day in range(9, 18)
    ]
    assert not compare(base, scattered, None).regressed


def test_a_folder_stands_for_its_newest_commit_but_for_the_new_runs():
    runs = [night(1, timed(3)), night(2, timed()), night(3, timed(1.2))]
    found = compare(runs, runs[-1:], None)
    assert [run.run_id for run in found.sides[0].base] == [runs[1].header.run_id]
    assert found.changes[0].percent == pytest.approx(20)


def test_a_bandwidth_probe_stands_in_for_a_control_but_the_peak_product_does_not():
    def beside(ms, **rates):
        samples = {name: [rate] * 7 for name, rate in rates.items()}
        return bare(ms, samples={"time_ms": [ms] * 7, **samples})

    (change,) = changes(beside(10, ceiling_gb_per_s=50), beside(20, ceiling_gb_per_s=25))
    assert (change.verdict, change.percent) == ("control slower too", pytest.approx(0))
    old, new = (beside(ms, ceiling_gb_per_s=50, ceiling_tflop_per_s=1 / ms) for ms in (10, 20))
    assert [(c.verdict, c.control) for c in changes(old, new)] == [("slower", None)]


def test_ratios_to_different_controls_are_never_compared():
    (change,) = changes(timed(), timed(0.5, 2, details={"control": "another"}))
    assert (change.control, change.percent) == (None, pytest.approx(0))


def test_a_disturbed_run_is_inconclusive():
    slow = timed(1.3)
    slow.metrics["cpu_wait_pct"] = Metric(30, "%", "lower")
    assert verdicts(timed(), slow) == [("inconclusive", False)]


def test_units_are_normalised_and_incompatible_ones_refused():
    (change,) = changes(bare(990, "ns"), bare(1.1, "us"))
    assert change.percent == pytest.approx(11.11, abs=0.01)
    (change,) = changes(bare(990, "ns"), bare(1.1, "MB"))
    assert (change.verdict, change.percent) == ("not comparable", None)
    assert normalised("KiB/us") == ("B/s", pytest.approx(1.024e9))


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        (timed(), failed(), [("fails", True)]),
        (timed(), failed("timeout"), [("fails", True)]),
        (timed(), failed("skipped"), [("missing", True)]),
        (timed(), [], [("missing", True)]),
        ([], failed(), [("fails", True)]),
        (failed(), failed(), [("still fails", False)]),
        (failed(), timed(), [("fixed", False)]),
        ([], timed(), [("new", False)]),
        (failed("unsupported"), failed("unsupported"), []),
        (timed(peer=True), failed(peer=True), [("fails", False)]),
        (timed(peer=True), timed(2, peer=True), [("slower", False)]),
        (timed(), timed(2, method_version=2), [("not comparable", False)]),
        (measuring(1e-3), measuring(1.05e-3), [("no worse", False)]),
        (measuring(1e-3), measuring(2e-3), [("worse", True)]),
        (measuring(0), measuring(1e-5), [("worse", True)]),
        (measuring(1e-3), measuring(0), [("better", False)]),
        (measuring(1e-3), measuring(math.nan), [("worse", True)]),
        (measuring(math.nan), measuring(math.nan), [("no worse", False)]),
        (measuring(1e-3), measuring(None), [("missing", True)]),
        (measuring(-2, "", "higher"), measuring(-3, "", "higher"), [("worse", True)]),
        (measuring(1, "", "higher"), measuring(math.nan, "", "higher"), [("worse", True)]),
    ],
)
def test_statuses_and_errors(before, after, wanted):
    assert verdicts(before, after) == wanted


@pytest.mark.parametrize(
    ("after", "regressed"),
    [
        (trained(1.001), set()),
        (trained(0.8), set()),
        (trained(1.1), {"final_loss"}),
        (trained(1.0, "degraded"), {"outcome"}),
        (trained(math.nan, "non-finite"), {"final_loss", "nonfinite", "outcome"}),
        (trained(9.0, "diverged", digest="other"), set()),
    ],
)
def test_worse_convergence_and_new_nans(after, regressed):
    found = changes(trained(1.0), after)
    assert {change.metric for change in found if change.regression} == regressed


def test_a_loss_that_repeats_exactly_is_not_inconclusive():
    assert set(verdicts(trained(1.0), trained(1.0))) == {("no worse", False)}


def test_cases_without_a_control_do_not_widen_the_intervals_of_those_with_one():
    others = [bare(1, name=str(number)) for number in range(50)]
    assert changes([timed(), *others], [timed(), *others])[0] == changes(timed(), timed())[0]


def test_thresholds_come_from_the_suite_unless_the_command_gives_one():
    lenient = {"thresholds": {"kernel": {"median_ms": 30, "rel_error": 200}}}
    assert verdicts(timed(), timed(1.2), **lenient) == [("no slower", False)]
    assert verdicts(timed(), timed(1.2), threshold=10, **lenient) == [("slower", True)]
    assert verdicts(measuring(1), measuring(2), threshold=10, **lenient) == [("no worse", False)]


def test_an_axis_at_its_default_is_the_case_without_it():
    grown = replace(timed(1.5), axes={"impl": "step", "layout": "dense"})
    defaults = {"kernel": {"layout": "dense"}}
    assert verdicts(timed(), grown, axis_defaults=defaults) == [("slower", True)]


def test_the_table_names_the_case_and_what_differs(compared):
    finished = compared(night(1, timed()), night(2, timed(1.25), torch="2.14.0", card="other"))
    assert finished.returncode == 1
    rows = [line.split() for line in finished.stdout.splitlines()]
    assert ["torch", "2.13.0", "2.14.0"] in rows
    assert ["commit", "commit0001", "commit0002"] in rows
    assert "SLOWER kernel step median_ms 10 ms 12.5 ms +25.0%" in " ".join(finished.stdout.split())


def test_a_diverged_run_stays_visible_in_strict_json(compared):
    base = night(1, trained(1.0), measuring(1e-3))
    new = night(2, trained(math.nan, "non-finite"), measuring(math.inf))
    found = strict_json(compared(base, new, "--format", "JSON").stdout)
    after = {change["metric"]: change["after"] for change in found["changes"]}
    assert found["regression"] is True
    assert (after["final_loss"], after["rel_error"]) == ("NaN", "Infinity")
    assert " ".join(found["changes"][0]) == (
        "device case metric unit before after percent interval control control_percent "
        "threshold_percent verdict regression note"
    )


def test_text_from_a_file_stays_text_in_markdown(compared):
    name = "a|b `c` <img src=x> [d](e) @f\n# g\\"
    runs = (night(day, timed(day, name=name), device="<b>CPU") for day in (1, 2))
    text = compared(*runs, "--format", "markdown").stdout
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    inline = [child for token in tokens for child in token.children or []]
    spans = [child.content.strip() for child in inline if child.type == "code_inline"]
    assert "kernel " + name.replace("\n", " ") in spans
    assert not {"html_inline", "link_open"} & {child.type for child in inline}
    assert sum(token.type == "heading_open" for token in tokens) == 1


def test_a_run_of_the_first_release_can_be_compared(cli):
    finished = cli("compare", GOLDEN, shutil.copy(GOLDEN, "copy.jsonl"), "--format", "json")
    assert finished.returncode == 0
    assert {c["percent"] for c in strict_json(finished.stdout)["changes"]} - {None} == {0}


def test_a_lost_device_is_missing_from_a_folder_but_not_from_a_file(cli, tmp_path):
    write(tmp_path / "base", night(1, timed()), night(1, timed(), device="Made-up GPU"))
    file = write(tmp_path / "new", night(2, timed()))
    assert cli("compare", "base", file).returncode == 0
    assert cli("compare", "base", "new").returncode == 1


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ("Another GPU", [], "no device is on both sides"),
        ("Made-up CPU", ["--threshold", "nan"], "must be a percentage"),
        ("Made-up CPU", ["--format", "md"], "format 'md'. Valid: table, markdown"),
    ],
)
def test_bad_input(compared, device, options, message):
    finished = compared(night(1, timed()), night(2, timed(), device=device), *options)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr


def test_earlier_uncommitted_edits_are_not_taken_for_repeats():
    edits = [night(2, timed()), night(3, timed()), night(4, timed(1.3))]
    for run in edits:
        run.header = replace(run.header, commit=Commit("same", dirty=True))
    assert compare([night(1, timed())], edits, None).regressed


def test_a_card_that_always_fails_hides_no_slowdown_of_the_others():
    def fleet(day, slowdown):
        return [night(day, failed("oom"), card="a"), night(day, timed(slowdown), card="b")]

    found = compare(fleet(1, 1), fleet(2, 2), None).changes
    assert [change.verdict for change in found] == ["still fails", "slower"]


def test_a_kernel_that_slows_less_than_its_control_is_not_called_faster():
    assert verdicts(timed(), timed(1.15 / 1.35, machine=1.35)) == [("control slower too", False)]


def test_a_result_that_may_grow_freely_is_not_called_no_slower():
    free = {timed().benchmark: {"median_ms": math.inf}}
    assert verdicts(timed(), timed(3), thresholds=free) == [("not judged", False)]
