"""The manual's commands that are not hwbench's own, each on as little work as shows it."""

import json
import random
import re
import runpy
import subprocess
import sys
import tarfile

import pytest
import torch

from tests.processes import CHECKOUT, environment, python
from tests.tracking.made_up import night, timed, write

CALIBRATE = CHECKOUT / "scripts" / "calibrate_gate.py"


def test_the_calibration_counts_alarms_and_catches(tmp_path):
    noise = random.Random(0)
    write(tmp_path / "unchanged", *(night(day, timed(noise=noise)) for day in range(3)))
    write(tmp_path / "slowed", night(3, timed(1.3, noise=noise)), night(4, timed(noise=noise)))
    printed = python(CALIBRATE, "rates", tmp_path).stdout
    assert "False alarms: 0.0%, 0 of 6 ordered pairs" in printed
    assert "Caught: 50.0%, 3 of 6 slowed kernels" in printed


def test_the_paired_calibration_counts_each_kind_of_trial(tmp_path):
    times = {"a": ["slower", 5.0], "b": ["inconclusive", 2.0]}
    trials = [
        {"trial": "own-unchanged", "alarm": True, "times": times},
        {"trial": "own-unchanged", "alarm": False, "times": {"a": ["no slower", 0.0]}},
        {"trial": "own-slowed", "alarm": True, "times": times},
        {"trial": "bisect-time", "found": False},
    ]
    lines = (json.dumps(trial | {"busy": True, "seconds": 9}) for trial in trials)
    (tmp_path / "trials.jsonl").write_text("\n".join(lines))
    printed = python(CHECKOUT / "scripts" / "calibrate_against.py", tmp_path).stdout
    assert "own-unchanged, busy: 1 false alarms in 2 pairs; 1 of 3 cases inconclusive" in printed
    assert "1 of 2 cases caught in 1 pairs, at +3.5%" in printed
    assert "found in 0 of 1" in printed


@pytest.mark.parametrize(
    ("metric", "verdict", "wanted"),
    [
        ("median_ms", "no slower", "the machine's, or that of `torch`"),
        ("median_ms", "inconclusive", "too noisy"),
        ("median_ms", "not comparable", "could not be tried"),
        ("median_ms", None, "could not be tried"),
        ("status", None, "the machine's"),
    ],
)
def test_only_an_alarm_that_was_measured_again_is_blamed_on_the_machine(metric, verdict, wanted):
    finding = runpy.run_path(str(CHECKOUT / "scripts" / "confirm_alarms.py"))["_finding"]
    alarm = {"case": "a", "metric": metric, "differences": ["torch", "device id"]}
    alarm["first_after"] = {"packages": ["torch"]}
    assert wanted in finding(alarm, verdict and {"verdict": verdict, "regression": False}, {"a"})


@pytest.mark.parametrize(("action", "folder"), [("run", "unchanged"), ("run-slowed", "slowed")])
@pytest.mark.slow
def test_the_calibration_slows_the_kernels_only_when_asked(tmp_path, monkeypatch, action, folder):
    def plan_only(command, env):
        assert command[-1] == str(tmp_path / folder)
        finished = python("-v", *command[1:], "--dry-run", env=env)
        assert ("import 'slowed_kernels'" in finished.stderr) == (folder == "slowed")
        assert "left out" not in finished.stderr
        return finished.returncode

    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setattr(subprocess, "call", plan_only)
    monkeypatch.setattr(sys, "argv", [CALIBRATE.name, action, str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(CALIBRATE), run_name="__main__")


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
    one_kernel = "-k", "test_lion_step and many-small and fp32"
    finished = python("-m", "pytest", "benchmarks", *options, *one_kernel, cwd=CHECKOUT)
    assert finished.returncode == 0, finished.stdout
    assert cli("import", "out.json", "--out", "runs").returncode == 0
    (case,) = json.loads(cli("export", "runs", "--format", "json").stdout)
    assert (case["param"], case["provenance"], case["rounds"]) == (
        "many-small-fp32",
        "imported",
        25,
    )
