import csv
import io
import json
import math
import platform
import shutil
from pathlib import Path

import pytest

import hwbench
from hwbench.store.privacy import scrub
from hwbench.store.runfile import append_records, mend_last_line, read_run
from hwbench.store.schema import OUT_OF_BUDGET, Metric
from tests.processes import CHECKOUT, output_of
from tests.synthetic import step_record, write_run

GOLDEN = Path(__file__).parent / "format-1.jsonl"


@pytest.fixture
def run_file(tmp_path):
    return write_run(tmp_path, [step_record(), step_record("torch-fused", ms=80.0)])


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_format_1_opens_whole():
    header, *records = map(strict, GOLDEN.read_text().splitlines())
    run, frame = read_run(GOLDEN), hwbench.load(GOLDEN)
    assert run.header.device.device_class == header["device"]["device_class"]
    assert list(frame["status"]) == ["ok", "ok", "ok", "unsupported"]
    assert run.noise.samples == next(r for r in records if r["kind"] == "noise")["samples"]
    for stored in (record for record in records if record["kind"] == "case"):
        (row,) = (r for r in frame.to_dict("records") if r.items() >= stored["axes"].items())
        values = {name: metric["value"] for name, metric in stored["metrics"].items()}
        assert row.items() >= (values | stored["details"]).items()
        assert (
            run.records["optimizer", frozenset(stored["axes"].items())].samples == stored["samples"]
        )


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("results/*.jsonl")), ids=lambda p: p.name)
def test_recorded_runs_open_and_are_complete(path):
    run = read_run(path)
    assert len(run.records) == len(run.header.plan.cases)


def test_non_finite_values_stay_visible_in_strict_json(cli, tmp_path):
    values = {"loss": math.nan, "up": math.inf, "down": -math.inf, "absent": None}
    metrics = {name: Metric(value, "", "lower") for name, value in values.items()}
    path = write_run(tmp_path, [step_record(metrics=metrics, curves={"loss": [1.0, math.nan]})])
    spelt = {"loss": "NaN", "up": "Infinity", "down": "-Infinity", "absent": None}
    stored = strict(path.read_text().splitlines()[1])
    assert {name: metric["value"] for name, metric in stored["metrics"].items()} == spelt
    assert stored["curves"] == {"loss": [1.0, "NaN"]}
    assert strict(cli("export", path, "--format", "JSON").stdout)[0].items() >= spelt.items()
    assert ",NaN,Infinity,-Infinity,," in cli("export", path).stdout
    assert hwbench.load(path).loc[0, "down"] == -math.inf


def test_a_file_cut_at_any_byte_keeps_its_whole_lines_and_can_be_appended_to(run_file):
    whole = run_file.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in {*range(ends[0], len(whole), 37), *ends, len(whole)}:
        run_file.write_bytes(whole[:cut])
        kept = sum(end <= cut for end in ends[1:])
        assert len(read_run(run_file).records) == kept
        mend_last_line(run_file)
        append_records(run_file, [step_record(shapes="resnet50")])
        assert len(read_run(run_file).records) == kept + 1


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace('{"kind"', '{"from_the_future":[1],"kind"'),
        lambda text: text + '{"kind":"telemetry"}\n',
    ],
)
def test_saving_habits_and_unknown_keys_change_nothing(run_file, as_saved):
    wanted = read_run(run_file)
    run_file.write_bytes(as_saved(run_file.read_text()).encode())
    assert read_run(run_file) == wanted
    mend_last_line(run_file)
    assert read_run(run_file) == wanted


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not a run file"),
        (lambda text: "run_id,device\n1,2\n", "not a run file"),
        (lambda text: "[" * 100_000, "not a run file"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "Upgrade hwbench"),
        (lambda text: text.replace('"kind":"case"', "oops", 1), "line 2: not a JSON object"),
        (lambda text: text.replace('"status":"ok",', "", 1), "line 2: required field missing"),
        (lambda text: text.replace('"value":80.0', '"value":"fast"'), "line 2: invalid value"),
        (lambda text: text + text, "a second run begins here"),
    ],
)
def test_a_bad_file_is_refused_alone_and_left_out_of_a_folder(cli, run_file, damage, message):
    bad = run_file.with_name("bad.jsonl")
    bad.write_text(damage(run_file.read_text()))
    alone, together = cli("show", bad), cli("show", bad.parent)
    assert (alone.returncode, together.returncode) == (2, 0)
    assert message in alone.stderr
    assert message in together.stderr
    assert "torch-fused" in together.stdout


def test_a_file_past_the_limit_is_refused_unread(cli, tmp_path):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(257 << 20)
    assert "over the limit of 256 MiB" in cli("show", "big.jsonl").stderr


def test_an_empty_folder_says_what_to_do(cli):
    assert "holds no run file" in cli("export", ".").stderr


def test_a_run_seen_twice_counts_once_as_its_fuller_copy(tmp_path):
    skipped = step_record(status="skipped", reason=OUT_OF_BUDGET, metrics={})
    path = write_run(tmp_path, [skipped])
    for name in ("a.jsonl", "z.JSONL"):
        shutil.copy(path, tmp_path / name)
    append_records(path, [step_record()])
    assert list(hwbench.load([tmp_path, str(path)])["status"]) == ["ok"]


def test_text_in_a_csv_stays_text_and_numbers_stay_numbers(cli, tmp_path):
    record = step_record(reason='@SUM(1,"2")\nx', metrics={"=delta": Metric(-1.5, "", "lower")})
    path = write_run(tmp_path, [record], device="=cmd|calc")
    assert cli("export", path, "--out", "new/cases.csv").returncode == 0
    (row,) = csv.DictReader(io.StringIO((tmp_path / "new/cases.csv").read_text()))
    assert (row["device"], row["reason"]) == ("'=cmd|calc", '\'@SUM(1,"2")\nx')
    assert row["'=delta"] == "-1.5"


@pytest.mark.parametrize("command", ["export", "dashboard"])
def test_an_output_never_replaces_a_run_and_a_bad_path_is_named(cli, run_file, command):
    before = run_file.read_bytes()
    assert "could overwrite a run" in cli(command, ".", "--out", run_file).stderr
    inside_a_file = cli(command, ".", "--out", run_file / "out")
    assert inside_a_file.returncode == 2
    assert run_file.name in inside_a_file.stderr
    assert run_file.read_bytes() == before


def test_reading_results_imports_neither_torch_nor_numba(run_file):
    code = """import sys, hwbench, hwbench.cli.report
print(len(hwbench.load(sys.argv[1])), {"torch", "numba"} & set(sys.modules))"""
    assert output_of(code, run_file) == "2 set()"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("File '/home/ada/my work/k.py', line 3", "File 'k.py', line 3"),
        (r"no C:\Users\ada\lib.dll here", "no lib.dll here"),
        ("ada on node-7\nfailed", "<user> on <host> failed"),
        ("3 GB/s and a/b stay, as does 1 / 2", "3 GB/s and a/b stay, as does 1 / 2"),
    ],
)
def test_reasons_name_no_path_user_or_host(monkeypatch, text, wanted):
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setattr(platform, "node", lambda: "node-7")
    assert scrub(text) == wanted
