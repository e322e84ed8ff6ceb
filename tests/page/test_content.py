"""The numbers that the page is given."""

import math
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import hwsuites
from hwbench.analysis import timelines
from hwbench.analysis.latest import latest_by_device
from hwbench.cli import report
from hwbench.cli.repeating import repeating_command
from hwbench.planning.cases import group_cases, make_plan
from hwbench.planning.suite_file import list_presets, read_suite
from hwbench.store.folders import NewestRuns, read_runs
from hwbench.store.schema import OUT_OF_BUDGET
from tests.page.content import content_of, tables_in
from tests.page.fleet import timed, with_metrics, write_night, write_nights
from tests.processes import CHECKOUT
from tests.synthetic import made_up, step_record, write_run
from tests.tracking.made_up import bare, night, write


def rates(content):
    return {
        (ranking["job"], ranking["kernel"]): {e["name"]: e["rate"] for e in ranking["entries"]}
        for ranking in content["rankings"]
    }


def notes(content):
    return [note["text"] for ranking in content["rankings"] for note in ranking["notes"]]


def test_only_like_cases_are_ranked(cli, tmp_path):
    plain = with_metrics(step_record(dtype="fp32"), params_per_s=5)
    warm = replace(plain, axes=plain.axes | {"cache": "warm"})
    lost = with_metrics(step_record(), params_per_s=7)
    write_run(tmp_path, [plain, warm, lost], device="First")
    changed = [replace(plain, method_version=2), warm, step_record(status="oom", metrics={})]
    write_run(tmp_path, changed, device="Second", run_id="run-2")
    write_run(tmp_path, [plain, lost], device="Third", run_id="run-3")
    content = content_of(cli, tmp_path)
    assert rates(content) == {
        ("AdamW step in fp32 on gpt2", "hwoptim"): {"First": 5, "Third": 5},
        ("AdamW step in bf16 on gpt2", "hwoptim"): {"First": 7, "Third": 7},
        ("optimizer adamw gpt2 fp32 cache=warm (fp32 state)", "hwoptim"): {"First": 5, "Second": 5},
    }
    assert notes(content) == [
        "Left out (other data or another method): Second.",
        "Left out (oom): Second.",
        "Left out (not run): Third.",
    ]


def test_a_narrower_run_by_a_new_method_keeps_the_ranking_of_what_it_did_not_measure(cli, tmp_path):
    ours, peer = (with_metrics(step_record(impl), params_per_s=5) for impl in ("hwoptim", "peer"))
    for device in ("A", "B"):
        write_run(tmp_path, [ours, peer], device=device, run_id=device)
    anew = [replace(with_metrics(r, params_per_s=50), method_version=2) for r in (ours, peer)]
    write_run(tmp_path, anew[:1], device="A", run_id="narrow", day=2)
    content = content_of(cli, tmp_path)
    assert rates(content) == {("AdamW step in bf16 on gpt2", "peer"): {"A": 5, "B": 5}}
    assert "A: From an earlier run (2026-01-01)." in notes(content)
    write_run(tmp_path, anew, device="A", run_id="whole", day=3)
    assert rates(content_of(cli, tmp_path)) == {}


def test_work_that_is_sized_to_the_device_is_compared_by_its_rate(cli, tmp_path):
    for device, rate in (("A", 1), ("B", 30)):
        peak = timed("peak_gemm", {"precision": "fp32"}, 50, {"tflop_per_s": rate})
        idle = timed("peak_gemm", {"precision": "tf32"}, 50, {"tflop_per_s": 1}, effect="no effect")
        unsized = timed("denormals", {"op": "mul", "dtype": "fp32", "inputs": "normal"}, 1)
        write_night(tmp_path, device, [peak, idle, unsized])
    content = content_of(cli, tmp_path)
    assert rates(content) == {("Matrix product in fp32", ""): {"A": 1e12, "B": 30e12}}
    assert [entry["time"] for entry in content["rankings"][0]["entries"]] == ["", ""]


def test_one_thread_of_a_cpu_is_not_set_against_a_whole_gpu(cli, tmp_path):
    sweep = [timed("working_set", {"size": "8KiB"}, 1, {"gb_per_s": 2})]
    for number, spec in enumerate(("cpu", "cuda:0", "cuda:1")):
        write_run(tmp_path, sweep, device=spec, run_id=f"run-{number}", spec=spec)
    assert list(rates(content_of(cli, tmp_path)).values()) == [{"cuda:0": 2e9, "cuda:1": 2e9}]


def test_a_precision_that_a_device_ignores_is_left_out_as_such(cli, tmp_path):
    axes = {"op": "mm", "shapes": "square-1024", "dtype": "fp32", "mode": "tf32", "impl": "torch"}
    for device, effect in (("A", "no effect"), ("B", "changes results"), ("C", "changes results")):
        write_night(tmp_path, device, [timed("gemm", axes, 1, {"tflop_per_s": 2}, effect=effect)])
    assert notes(content_of(cli, tmp_path)) == ["Left out (it ignores this precision): A."]


def test_a_leader_that_another_kernel_finds_slower_is_said_to_depend_on_it(cli, tmp_path):
    for device, times in {"A": (10.0, 40.0), "B": (20.0, 30.0)}.items():
        kernels = zip(("hwoptim", "torch-fused"), times, strict=True)
        write_night(tmp_path, device, [step_record(impl, ms=ms) for impl, ms in kernels])
    assert notes(content_of(cli, tmp_path))[0].endswith("A is slower than B with torch-fused.")


@pytest.mark.history
def test_a_history_that_a_second_process_judges_is_the_same(cli, tmp_path, monkeypatch):
    write_nights(tmp_path, "A", 1, [step_record()])
    alone = content_of(cli, tmp_path)
    monkeypatch.setattr(report, "_READ_TWICE_BYTES", 0)
    monkeypatch.setattr(report, "usable_threads", lambda _: 2)
    assert content_of(cli, tmp_path) == alone


def test_without_ruptures_the_page_only_lacks_its_history(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ruptures", None)
    write_nights(tmp_path, "A", 6, [step_record()])
    content = content_of(cli, tmp_path)
    assert (content["history"], len(content["results"])) == (None, 1)


@pytest.mark.parametrize(("reliable", "expected"), [(True, 1e6 / 8), (False, None)])
def test_work_per_joule_needs_a_reliable_reading(cli, tmp_path, reliable, expected):
    record = step_record(ms=40.0, details={"power_reliable": reliable})
    record = with_metrics(record, params_per_s=25e6, power_w=1, energy_per_step_j=8)
    for device in "AB":
        write_night(tmp_path, device, [record])
    assert content_of(cli, tmp_path)["rankings"][0]["entries"][0].get("per_joule") == expected


def test_an_emulation_is_labelled_and_has_no_speed_to_compare(cli, tmp_path):
    record = step_record()
    emulated = {name: replace(m, provenance="emulated") for name, m in record.metrics.items()}
    for device in "AB":
        write_night(tmp_path, device, [replace(record, metrics=emulated)])
    content = content_of(cli, tmp_path)
    assert (content["rankings"], content["charts"]) == ([], [])
    assert content["devices"][0]["views"]["optimizers"]["summaries"] == []
    assert "40.0 ms (emulated)" in str(tables_in(content)[0]["rows"])


def test_a_cell_has_its_number_to_sort_by_and_a_time_its_own_unit(cli, tmp_path):
    figures = {"a": (1234.0, 0.2), "b": (4.11e-5, 0.7), "c": (1.01e-6, math.nan)}
    records = [with_metrics(step_record(n, ms=ms), ceiling_pct=x) for n, (ms, x) in figures.items()]
    write_run(tmp_path, records)
    (table,) = tables_in(content_of(cli, tmp_path))
    columns = {
        (column["header"], column["better"]): [row["cells"][at][:2] for row in table["rows"]]
        for at, column in enumerate(table["columns"])
    }
    assert columns["time", "lower"] == [
        ["1.23 s", 1234],
        ["41.1 ns", 4.11e-5],
        ["1.01 ns", 1.01e-6],
    ]
    assert columns["ceiling", "higher"][:2] == [["<1%", 0.2], ["<1%", 0.7]]


@pytest.mark.parametrize(
    "preset", [name for name in list_presets(hwsuites.PRESETS) if name != "full"]
)
def test_the_command_selects_its_case_and_little_else(preset):
    suite = read_suite(list_presets(hwsuites.PRESETS)[preset], preset=True)
    plan = make_plan(suite)
    header = replace(night(0).header, plan=plan, command=["hwbench", "run", preset])
    for group in {own[0].benchmark: own for own in group_cases(plan.cases)}.values():
        words = shlex.split(repeating_command(header, group[0]).text)
        assert words[:5] == ["hwbench", "run", preset, "--device", "cpu"]
        again = make_plan(suite, words[6::2]).cases
        assert again == group


def test_the_command_keeps_what_narrowed_the_group_and_quotes_users_text():
    options = "--ray ADDRESS --device all --select impl=a,b --select DTYPE=fp32,bf16"
    options += " --budget 9 --model m:f"
    case = replace(night(0, bare(1)).header.plan.cases[0], axes={"dtype": "$(id); 'x", "impl": "a"})
    command = ["hwbench", "run", "my suite.toml", *options.split()]
    header = replace(night(0, cases=[case]).header, command=command)
    text, needs = repeating_command(header, case)
    assert shlex.split(text) == [
        *("hwbench", "run", "my suite.toml", "--device", "cpu", "--model", "m:f"),
        *("--select", "benchmark=kernel", "--select", "dtype=$(id); 'x", "--select", "impl=a"),
    ]
    assert needs == "the path of my suite.toml"
    assert repeating_command(replace(header, command=["rm", "x"]), case).text == ""


def offered_plan(command):
    """As `hwbench run --dry-run` plans it, which is where it would be refused."""
    if "mktemp" in command:
        shell = ["sh", "-c", f'hwbench() {{ cat "$2"; rm "$2"; }}; {command}']
        Path("written.toml").write_bytes(subprocess.check_output(shell))
        return make_plan(read_suite(Path("written.toml")))
    _, _, suite, _, _, *options = shlex.split(command)
    return make_plan(read_suite(list_presets(hwsuites.PRESETS)[suite], preset=True), options[1::2])


def test_a_selected_value_that_a_group_lacks_is_left_out_of_its_command():
    selection = "impl=hwoptim,deepspeed"
    plan = offered_plan(f"hwbench run optimizers --device cpu --select {selection}")
    command = ["hwbench", "run", "optimizers", "--select", selection]
    header = replace(night(0).header, plan=plan, command=command)
    groups = {frozenset(case.variant for case in own): own for own in group_cases(plan.cases)}
    assert len(groups) > 1
    for group in groups.values():
        assert offered_plan(repeating_command(header, group[0]).text).cases == group


def test_a_case_that_its_preset_has_lost_is_repeated_from_a_suite_of_its_own(cli):
    plan = offered_plan("hwbench run optimizers --device cpu --select optimizer=lion")
    header = replace(night(0).header, plan=plan, command=["hwbench", "run", "gemm"])
    header = replace(header, plan=replace(plan, suite="gemm"))
    group = next(iter(group_cases(plan.cases)))
    assert offered_plan(repeating_command(header, group[0]).text).cases == group


@pytest.mark.slow
def test_every_command_that_the_recorded_runs_offer_gives_its_case(cli):
    results = content_of(cli, CHECKOUT / "results")["results"].values()
    offered = {r["command"][0]: r for r in results if not r["command"][1]}
    # Planning a fine-tuning job would fetch its model.
    offered = {command: r for command, r in offered.items() if "--model hf://" not in command}
    assert len(offered) > 100
    for command, result in offered.items():
        planned = [case.axes for case in offered_plan(command).cases]
        assert any(result["axes"].items() <= axes.items() for axes in planned), command


def test_the_runs_that_are_kept_give_the_same_results_as_all(tmp_path):
    skipped = step_record(status="skipped", reason="no memory", metrics={})
    unreached = step_record(dtype="fp32", status="skipped", reason=OUT_OF_BUDGET, metrics={})
    nights = [[step_record(ms=1.0)], [step_record(ms=2.0), step_record(dtype="fp32")]]
    nights += [[step_record(ms=3.0)], [skipped, unreached], [skipped], []]
    for day, records in enumerate(nights, 1):
        write_run(tmp_path, records, run_id=f"run-{day}", day=day)
    runs, newest = read_runs([tmp_path]), NewestRuns()
    assert list(newest.watching(runs[::-1])) == runs[::-1]
    assert [run.header.run_id for run in newest.runs] == [
        "run-1",
        "run-2",
        "run-3",
        "run-5",
        "run-6",
    ]
    (kept,), (whole,) = latest_by_device(newest.runs), latest_by_device(runs)
    assert vars(kept) == vars(whole)


def test_of_two_copies_of_a_run_the_resumed_one_is_kept(tmp_path):
    write_run(tmp_path, [step_record(), step_record(dtype="fp32")])
    (whole,) = read_runs([tmp_path])
    begun = replace(whole, records=dict(list(whole.records.items())[:1]))
    for copies in ([begun, whole], [whole, begun]):
        newest = NewestRuns()
        list(newest.watching(copies))
        assert newest.runs == [whole]


@pytest.mark.history
def test_thinning_keeps_the_changes_the_spikes_and_the_newest_runs(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timelines, "_MOST_POINTS", 24)
    times = [(10 + day % 3 / 10) * (2 if day >= 41 else 1) for day in range(90)]
    times[17] = 90.0
    write(tmp_path, *(night(day, bare(ms)) for day, ms in enumerate(times)))
    content = content_of(cli, tmp_path)
    (series,) = content["history"]["series"]
    assert {0, 17, 40, 41, 87, 88, 89} < set(series["at"])
    assert (series["count"], len(series["at"]) < 30) == (90, True)
    assert series["charts"][0][1] == pytest.approx([times[day] for day in series["at"]])
    assert [(c["run"], c["cells"][4]) for c in content["history"]["changes"]] == [
        (41, "commit0040 -> commit0041")
    ]
    assert content["results"][series["result"]]["run"].startswith("night-89")


@pytest.mark.history
def test_a_history_keeps_its_nans_its_doubts_and_its_source(cli, tmp_path):
    for day, (ms, wait) in enumerate([(1, 0), (2, 50), (math.nan, 0)]):
        metrics = {"median_ms": ms, "cpu_wait_pct": wait}
        write_night(
            tmp_path, "A", [made_up("bandwidth", {"impl": "copy"}, metrics, "imported")], day
        )
    (series,) = content_of(cli, tmp_path)["history"]["series"]
    assert series["charts"][0][1] == [1, 2, "NaN"]
    assert (series["disturbed"], series["provenance"]) == ([1], "imported")


@pytest.mark.history
def test_an_acknowledged_regression_is_not_new(cli, tmp_path):
    def standings():
        return [change["standing"] for change in content_of(cli, tmp_path)["history"]["changes"]]

    write_nights(tmp_path, "A", 12, [step_record()])
    assert standings() == ["new"]
    assert cli("track", tmp_path, "--acknowledge", "all").returncode == 0
    assert standings() == ["acknowledged"]
