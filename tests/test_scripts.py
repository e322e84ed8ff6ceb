"""The manual's commands that are not hwbench's own, each on as little work as shows it."""

import json
import re
import runpy
import subprocess
import sys
import tarfile
from zipfile import ZipFile

import pytest
import torch

from tests.pairing.made_up import pair, sampled
from tests.processes import CHECKOUT, environment, python
from tests.tracking.made_up import night, timed, write

CALIBRATE, RATES = (CHECKOUT / "scripts" / name for name in ("calibrate.py", "gate_rates.py"))


def archive(path, *runs):
    with ZipFile(path, "w") as file:
        file.comment = b"9"
        for run in runs:
            file.write(own := write(path.with_suffix(""), run), own.name)


def test_the_rates_count_alarms_and_catches(tmp_path):
    for day, slowdown in enumerate([1, 1, 1.3]):
        archive(tmp_path / f"nightly-idle-{day}.zip", night(day, timed(slowdown)))
    slowed = {"details": {"slowed_pct": 5}}
    base = [sampled([10] * 4, name) for name in "abc"]
    new = sampled([10.5] * 4, "a", **slowed), sampled([10] * 4, "b", **slowed)
    archive(tmp_path / "own-idle-0.zip", *pair(base, [*new, sampled([9, 11, 12, 8], "c")]))
    printed = python(RATES, tmp_path).stdout
    assert "  false alarms: 2 of 6" in printed
    assert "all 10% slower: caught: 4 of 6" in printed
    assert "cases 5% slower: caught: 1 of 2" in printed
    assert "unchanged cases: unsettled: 1 of 1" in printed


def test_the_rule_keeps_its_rates_on_the_recorded_trials():
    printed = python(RATES, CHECKOUT / "calibration").stdout
    trials = [own for own in re.split(r"\n(?! )", printed) if re.match("nightly|against", own)]
    bounds = {"false alarms": (0, 1 / 40), "unsettled": (0, 1 / 4), "caught": (0.9, 1)}
    for name, (least, most) in bounds.items():
        rates = re.findall(rf"{name}: (\d+) of (\d+)", "\n".join(trials))
        assert rates
        assert all(least <= int(times) / int(of) <= most for times, of in rates), printed


@pytest.mark.parametrize(
    ("metric", "verdict", "percent", "wanted"),
    [
        ("median_ms", "no slower", 0, "the machine's, or that of `torch`"),
        ("median_ms", "inconclusive", 4, "too noisy"),
        ("median_ms", "inconclusive", 40, "could not be tried"),
        ("median_ms", "not comparable", None, "could not be tried"),
        ("median_ms", None, None, "could not be tried"),
        ("status", None, None, "the machine's"),
    ],
)
def test_only_an_alarm_that_was_measured_again_is_cleared(metric, verdict, percent, wanted):
    finding = runpy.run_path(str(CHECKOUT / "scripts" / "confirm_alarms.py"))["_finding"]
    alarm = {"case": "a", "metric": metric, "differences": ["torch", "device id"]}
    alarm["first_after"] = {"packages": ["torch"]}
    again = {"verdict": verdict, "regression": False, "percent": percent, "threshold_percent": 5}
    assert wanted in finding(alarm, verdict and again, {"a"})


@pytest.mark.slow
def test_a_trial_is_recorded_with_its_truth(tmp_path):
    assert python(CALIBRATE, tmp_path, "own:50", "idle").returncode == 0
    assert re.search(r"cases 50% slower: caught: \d of 3", python(RATES, tmp_path).stdout)


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="needs no GPU")
@pytest.mark.slow
def test_the_gpu_check_goes_on_past_failures_and_logs_them(tmp_path):
    command = [CHECKOUT / "scripts" / "gpu_check.sh", "out", "hardware", "gemm"]
    variables = environment(PYTHON=sys.executable, TEST_S="0")
    assert subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True).returncode == 1
    assert (tmp_path / "out" / "log.txt").read_text().count("there is no device cuda here") == 2


# A suite leaves nine files.
STAND_IN_PYTHON = """#!/bin/sh
[ "$3" != run ] || for number in 1 2 3 4 5 6 7 8 9; do echo >"$8/$4-$number.png"; done
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's tools")
def test_the_gpu_check_asks_the_card_first_and_leaves_one_archive_and_the_log(tmp_path):
    (stand_in := tmp_path / "python").write_text(STAND_IN_PYTHON)
    stand_in.chmod(0o755)
    command = [CHECKOUT / "scripts" / "gpu_check.sh", "out", "quick", "gemm"]
    subprocess.run(command, cwd=tmp_path, env=environment(PYTHON=str(stand_in)), check=True)
    log, archive = sorted((tmp_path / "out").iterdir())
    with tarfile.open(archive) as packed:
        assert sum(member.isfile() for member in packed) == 18
    alone, together = re.findall(r"== pytest (.*) -q", log.read_text())
    assert alone == "-m gpu_only"
    assert re.fullmatch(r"-m gpu and not gpu_only -n \d+ --maxprocesses 8", together)


@pytest.mark.slow
def test_the_kernels_benchmarks_write_what_import_reads(cli, tmp_path):
    options = "--benchmark-only", "--benchmark-json", tmp_path / "out.json"
    one_kernel = "-k", "test_adamw_step and many-small and fp32"
    finished = python("-m", "pytest", "benchmarks", *options, *one_kernel, cwd=CHECKOUT)
    assert finished.returncode == 0, finished.stdout
    assert cli("import", "out.json", "--out", "runs").returncode == 0
    (case,) = json.loads(cli("export", "runs", "--format", "json").stdout)
    assert (case["param"], case["provenance"], case["rounds"]) == (
        "many-small-fp32",
        "imported",
        100,
    )
