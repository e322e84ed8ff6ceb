"""The benchmark of the project's own speed keeps running."""

import re
import shutil
import sys

import pytest

import hwoptim
from benchmarks.gaps import Checkout, commands
from benchmarks.gaps.__main__ import main
from hwbench.cli.app import app
from tests.processes import CHECKOUT, python

RATIO = r"(\d+\.\d\d) \(\d"


def test_the_table_has_the_worst_gap_first(capsys):
    main(["^AdamW (fp32, 600k|state_dict, small)", "^hwbench list", "--rounds", "1"])
    out = capsys.readouterr().out
    rows = [line for line in out.splitlines() if re.match("AdamW|hwbench", line)]
    distances = [max(map(float, re.findall(RATIO, row))) for row in rows]
    assert len(rows) == 5
    assert distances == sorted(distances, reverse=True)
    assert out.count("streaming") == 2


def test_every_command_has_a_row():
    names = {row.name.split(",")[0] for row in commands.rows()} | {"hwbench estimate"}
    wanted = {each.name for each in app.registered_commands}
    assert {f"hwbench {name}" for name in wanted} <= names


def test_a_checkout_has_its_own_hwoptim(tmp_path):
    (package := tmp_path / "optimizers/hwoptim").mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "late.py").write_text("")
    other = Checkout(tmp_path)
    with other.imported() as theirs:
        assert theirs.__path__ == [str(package)]
    assert sys.modules["hwoptim"] is hwoptim
    with other.imported():
        assert __import__("hwoptim.late") is theirs
    assert "hwoptim.late" not in sys.modules


@pytest.mark.slow
def test_what_another_checkout_lacks_is_skipped(tmp_path):
    shutil.copytree(CHECKOUT / "optimizers", tmp_path / "optimizers")
    (tmp_path / "optimizers/hwoptim/lion.py").unlink()
    arguments = "^(AdamW|Lion) fp32, small", "--against", tmp_path, "--rounds", 1
    finished = python("-m", "benchmarks.gaps", *arguments, cwd=CHECKOUT)
    table, lacking = finished.stdout.split("could not run")
    assert len(re.findall(RATIO, table)) == 2
    assert "Lion fp32, small (No module named" in lacking


@pytest.mark.slow
def test_every_small_row_runs():
    rows = r", small$|^hwbench.*(one run|one case| 11 |, 11|small steps|dry run)|compiled before"
    finished = python("-m", "benchmarks.gaps", rows, "--rounds", 1, cwd=CHECKOUT, timeout=1200)
    assert finished.returncode == 0, finished.stderr
