"""Training suites from the command line, with users' own workloads and texts."""

import os

import pytest

import hwbench
import hwsuites
from hwbench.errors import InputError
from hwbench.planning.cases import make_plan
from hwbench.planning.discovery import load_benchmarks
from hwbench.planning.suite_file import read_suite
from hwsuites.convergence.arguments import require_workloads, with_workloads
from hwsuites.convergence.task import digest_of, load_workload
from hwsuites.convergence.workloads.text import python_text

load_benchmarks(hwsuites.MODULES)

SUITE = """version = 1
[settings]
sample_s = 0
[[benchmark]]
name = "convergence"
workload = "gru"
optimizer = "adamw"
seed = 0
recipe = ["fp32", "fp16"]
impl = "torch-forloop"
"""
EMULATED = """[[benchmark]]
name = "convergence"
optimizer = "adamw"
seed = 0
recipe = "bf16-kahan"
mode = "reduced"
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def read(text=SUITE):
        (tmp_path / "suite.toml").write_text(text)
        return read_suite(tmp_path / "suite.toml")

    return read


def here(function):
    return function()


def test_a_users_workload_and_optimizer_are_trained_judged_and_timed(cli, tmp_path):
    (tmp_path / "suite.toml").write_text(SUITE + EMULATED)
    own = "--workload", "tests.training.toys:regression"
    own += "--optimizer", "tests.training.toys:UsersAdamW"
    finished = cli(
        "run",
        "suite.toml",
        *own,
        "--select",
        "lr=1e-2",
        "--device",
        "cpu",
        "--out",
        ".",
        "--details",
    )
    assert finished.returncode == 0, finished.stderr

    cases = hwbench.load(tmp_path).set_index(["recipe", "impl"])
    assert list(cases["status"]) == ["ok"] * 5
    assert cases["control_loss"].nunique() == cases["data_digest"].nunique() == 1
    base, users = cases.loc["fp32", "torch-forloop"], cases.loc["fp32"].iloc[1]
    assert (base["speedup"], base["outcome"], users["outcome"]) == (1, "matches", "matches")
    assert base["samples_per_s"] == pytest.approx(48e3 / base["median_ms"])
    assert base["seconds_to_target"] == pytest.approx(
        base["steps_to_target"] * base["median_ms"] / 1e3
    )
    assert base[["forward_pct", "backward_pct", "optimizer_pct"]].sum() == pytest.approx(100)
    # 321 weights, two moments of each, and four step counts.
    assert base["peak_memory_bytes"] > base["resident_bytes"] == 4 * (3 * 321 + 4)

    emulated = cases.loc["bf16-kahan", "hwoptim"]
    assert emulated["provenance"] == "emulated"
    assert emulated[["median_ms", "samples_per_s", "speedup", "seconds_to_target"]].isna().all()
    assert cases.loc["fp16", "torch-forloop"]["nan_cause"] == "eps rounded to zero"
    assert "Remedy for eps rounded to zero" in finished.stdout
    assert "Not enough evidence" in cli("advise", ".", "--details").stdout


def test_usual_rates_are_planned_as_numbers(suite):
    plan = make_plan(suite(), ["recipe=fp32", "eps=0.00000001"])
    assert [case.axes["lr"] for case in plan.cases] == [0.003, 0.0003]
    assert make_plan(suite(), ["lr=3e-4"]) == make_plan(suite(), ["lr=tenth"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lr = -1", "lr must be a number from"),
        ("lr = nan", "lr must be a number from"),
        ("eps = 0", "eps must be a number"),
        ("steps = 2.5", "steps must be a whole number from 10 to 1,000,000, or usual"),
        ('mode = "tf32"', "do not go together"),
    ],
)
def test_a_bad_number_is_refused(suite, line, message):
    with pytest.raises(InputError, match=message):
        suite(SUITE + line)


def test_a_text_gives_the_same_data_however_it_was_saved(suite, tmp_path):
    text, digests = python_text(large=False)[:30_000], set()
    (tmp_path / "a.txt").write_text(text, encoding="utf-8", newline="\n")
    (tmp_path / "my notes.TXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    for name in ("a.txt", "my notes.TXT"):
        plan = make_plan(with_workloads(suite(), [str(tmp_path / name)], here))
        assert str(tmp_path) not in repr(plan)
        require_workloads(plan, here)
        digests.add(digest_of(load_workload(plan.cases[0].axes["workload"], "small").train))
    assert len(digests) == 1

    (tmp_path / "my notes.TXT").write_text(text[::-1], encoding="utf-8")
    with pytest.raises(InputError, match="give --resume with all the run's arguments"):
        require_workloads(plan, here)


@pytest.mark.parametrize(
    ("argument", "content", "message"),
    [
        ("short.txt", b"Too short.", "20,000 bytes or more"),
        ("wide.txt", "é".encode("utf-16") * 9000, "Save it as UTF-8"),
        ("missing.txt", None, "no such file"),
        ("gru", None, "--select workload=gru"),
        ("nowhere:make", None, "there is no module 'nowhere'"),
        ("tests.training.toys:not_a_workload", None, "it gives a Linear"),
        ("tests.training.toys:with_a_vector_loss", None, "a tensor of one number"),
        ("tests.training.toys:with_a_built_model", None, "builds a new torch.nn.Module"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_workload_is_refused(suite, tmp_path, monkeypatch, argument, content, message):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / argument).write_bytes(content)
    with pytest.raises(InputError, match=message):
        with_workloads(suite(), [argument], here)
