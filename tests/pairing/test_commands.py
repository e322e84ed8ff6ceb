"""`run --against`, `bisect` and `--benchmark`, as a user runs them."""

import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from hwbench.store.folders import read_runs
from tests.pairing.projects import SUITE, Project, benchmark, kernel, verdicts_in

pytestmark = pytest.mark.skipif(os.name != "posix", reason="builds run in sh")

OWN = "bench.toml", "--benchmark", "bench"


@pytest.fixture
def project(tmp_path):
    own = Project(tmp_path / "project")
    own.first = own.commit({"bench.toml": SUITE, "bench.py": benchmark("a"), "kernel.py": kernel()})
    return own


def test_against_judges_time_errors_and_failures_of_an_editable_install(tmp_path, cli):
    project, out, checks = Project(tmp_path / "project"), tmp_path / "out", tmp_path / "checks"
    impls = "same", "slow", "rough", "broken"
    files = {"bench.toml": SUITE, "bench.py": benchmark(*impls), "lib/kernel.py": kernel()}
    base_commit = project.commit(files)
    worse = kernel({"slow": 1.05}, {"rough": 1e-3}, ["broken"])
    second = 'hwbench.benchmark(axes={"impl": ["a"]}, name="second", metrics=METRICS)(own)'
    project.write({"bench.py": benchmark(*impls, "added") + second, "lib/kernel.py": worse})
    project.write({"bench.toml": f'{SUITE}[[benchmark]]\nname = "second"'})
    before = project.state()

    flags = "--against", "main", "--threshold", 3, "--format", "json", "--out", out
    finished = project.hwbench("run", *OWN, *flags, path=[project.folder / "lib"], CHECKS=checks)

    notable = {key: v for key, v in verdicts_in(finished).items() if not v.startswith("no ")}
    assert (finished.returncode, project.state()) == (1, before)
    assert notable == {
        ("slow", "median_ms"): "slower",
        ("rough", "error"): "worse",
        ("broken", "status"): "fails",
        ("added", "status"): "new",
        ("second a", "status"): "new",
    }
    files, processes = map(set, zip(*map(str.split, checks.read_text().splitlines()), strict=True))
    assert len(files) == 2
    assert len(processes) >= 8
    assert not any(Path(file).exists() or str(project.folder) in file for file in files)

    base, new = read_runs([out])
    assert [(run.header.commit.id, run.header.commit.dirty) for run in (base, new)] == [
        (base_commit, False),
        (base_commit, True),
    ]
    assert base.header.code["kernel"].digest != new.header.code["kernel"].digest
    assert str(tmp_path) not in new.path.read_text()
    again = cli("compare", base.path, new.path, "--threshold", 3, "--format", "json")
    assert (again.returncode, again.stdout) == (1, finished.stdout)
    assert cli("show", out).returncode == 0
    assert "cannot be resumed" in cli("run", "--resume", base.path).stderr


def test_bisect_builds_skips_and_backports_a_benchmark_that_is_not_committed(tmp_path):
    project = Project(tmp_path)
    sources = [kernel(), kernel(), None, kernel(), *[kernel(error={"a": 1e-3})] * 2]
    commits = []
    for source in sources:
        (tmp_path / "kernel.in").unlink(missing_ok=True)
        commits.append(project.commit({"kernel.in": source} if source else {}))
    project.write({"bench.toml": SUITE, "bench.py": benchmark("a")})
    flags = "--build", "cp kernel.in kernel.py", "--format", "json"
    finished = project.hwbench("bisect", commits[0], "HEAD", *OWN, *flags)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    ((step,),) = [change["commits"] for change in report["changes"]]
    assert (step["commit"], step["against"], step["metric"]) == (commits[4], commits[3], "error")
    assert report["skipped"] == {commits[2]: "--build exited with status 1"}


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ("run nightly --against mian", "'mian' is no commit of this repository. Give a branch"),
        ("run nightly --against=--all", "'--all' is no commit"),
        ("run nightly --against HEAD:kernel.py", "is no commit"),
        ("run nightly --against HEAD --build false", "in the working tree, --build exited with"),
        ("run nightly --against HEAD --build 'pip install -e .'", "Build in place"),
        ("run nightly --against HEAD --device all", "leave out --ray and --device all"),
        ("run nightly --against HEAD --format yaml", "unknown format"),
        ("run nightly --threshold 3", "add --against REV"),
        ("run bench.toml", "To load one of your own, add --benchmark MODULE"),
        ("run bench.toml --benchmark bnech", "there is no module 'bnech'"),
        ("run bench.toml --benchmark my-bench.py", "no hyphen"),
        ("bisect HEAD HEAD nightly", "Give an older commit as GOOD"),
        ("bisect HEAD HEAD~1 nightly", "BAD is older than GOOD"),
    ],
)
def test_a_mistake_is_named_with_its_fix(project, cli, monkeypatch, arguments, wanted):
    project.commit()
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    finished = cli(*shlex.split(arguments))
    assert (finished.returncode, finished.stdout) == (2, "")
    assert wanted in finished.stderr


def test_no_repository_and_a_shallow_clone(project, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert "Run this in your project's clone" in cli("run", "--against", "main").stderr
    project.commit()
    project.git("clone", "-q", "--depth", 1, project.folder.as_uri(), tmp_path / "shallow")
    monkeypatch.chdir(tmp_path / "shallow")
    for arguments in (["run", "--against", "HEAD~1"], ["bisect", project.first, "HEAD", "nightly"]):
        assert "git fetch --unshallow" in cli(*arguments).stderr


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("during", ["a build", pytest.param("a check", marks=pytest.mark.slow)])
def test_nothing_is_left_after_an_interruption(project, tmp_path, ending, during):
    mark, scratch = tmp_path / "mark", tmp_path / "scratch"
    scratch.mkdir()
    stall = f"import time; open({str(mark)!r}, 'w'); time.sleep(150)"
    project.commit({"kernel.py": stall})
    project.commit({"kernel.py": kernel()})
    flags = ["--build", f"touch {mark}; sleep 150"] if during == "a build" else []
    before = project.state()
    flags += ["--against", "HEAD~1", "--out", tmp_path / "out"]
    with project.start("run", *OWN, *flags, TMPDIR=scratch) as command:
        wait_for(lambda: mark.exists() or command.poll() is not None)
        started = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(ending)
        _, printed = command.communicate(timeout=60)
    wait_for(lambda: all(map(has_ended, started)) and not any(scratch.glob("hwbench-*")))
    assert (project.state(), "Traceback" in printed) == (before, False)
    assert command.returncode == (130 if ending == signal.SIGINT else -ending)


@pytest.mark.slow
def test_a_plain_run_loads_a_file_and_so_does_its_resume(project, tmp_path):
    project.write({"benchmarks/mine.py": benchmark("a")})
    flags = "--benchmark", "benchmarks/mine.py", "--out", tmp_path / "out", "--budget", 0.01
    project.hwbench("run", "bench.toml", *flags)
    (run,) = read_runs([tmp_path / "out"])
    assert (len(run.pending), run.header.flags[1]) == (1, ("--benchmark", "benchmarks.mine"))
    assert project.hwbench("run", "--resume", run.path).returncode == 0
    assert [record.status for record in read_runs([run.path])[0].records.values()] == ["ok"]


@pytest.mark.parametrize(
    ("files", "arguments", "wanted"),
    [
        ({"kernel.py": "import built"}, OWN, "no case runs on either side"),
        ({"bench.py": "import built"}, OWN, "make those with --build CMD"),
        ({}, [*OWN, "--budget", "0.001"], "--budget ran out before any case"),
        ({}, ["nightly", "--select", "optimizer=sgd"], "these cases use nothing from"),
    ],
)
def test_a_gate_that_can_judge_nothing_does_not_pass(project, files, arguments, wanted):
    project.commit(files)
    finished = project.hwbench("run", *arguments, "--against", "HEAD")
    assert (finished.returncode, wanted in finished.stderr) == (2, True), finished.stderr


def test_a_case_that_only_fails_in_a_later_pass_fails(project, tmp_path):
    late = f"import os\nif os.path.exists({str(tmp_path / 'seen')!r}): os.abort()\n"
    project.write({"kernel.py": f"{kernel()}{late}open({str(tmp_path / 'seen')!r}, 'w')"})
    finished = project.hwbench("run", *OWN, "--against", "HEAD", "--format", "json")
    assert verdicts_in(finished) == {("a", "status"): "fails"}


def test_a_base_that_runs_no_case_is_not_taken_for_a_pass(project):
    old = project.commit({"kernel.py": "raise KeyError('old')"})
    project.commit({"kernel.py": kernel()})
    finished = project.hwbench("run", *OWN, "--against", old)
    assert (finished.returncode, "Could not judge" in finished.stdout) == (2, True)
    assert "KeyError: 'old'" in finished.stdout
    finished = project.hwbench("bisect", old, "HEAD", *OWN)
    assert (finished.returncode, "Give a later commit as GOOD" in finished.stderr) == (2, True)


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("module", ["added", "added.kernel"])
def test_a_first_benchmark_passes_unless_its_code_may_have_been_renamed(
    project, module, is_renamed
):
    own = benchmark("a").replace("import kernel", f"import {module} as kernel")
    file = "added/__init__.py" if "." in module else "first.py"
    project.write({file: own, f"{module.replace('.', '/')}.py": kernel({"a": 2})})
    if is_renamed:
        (project.folder / "kernel.py").unlink()
    name = file.partition("/")[0].removesuffix(".py")
    finished = project.hwbench("run", "--benchmark", name, "--against", "HEAD")
    assert finished.returncode == 2 * is_renamed, finished.stderr
    assert ("there is no base" in finished.stdout) != is_renamed


def test_a_slowdown_does_not_pass_under_a_new_name(project):
    project.write({"bench.py": benchmark("a").replace("def own(", "def renamed(")})
    project.write({"kernel.py": kernel({"a": 4})})
    finished = project.hwbench("run", "--benchmark", "bench", "--against", "main")
    assert (finished.returncode, "other cases in place of 1" in finished.stdout) == (2, True)


def test_a_pull_request_needs_no_suite_file_and_leaves_a_plot(project, tmp_path):
    project.write({"kernel.py": kernel({"a": 1.6})})
    flags = "--against", "main", "--format", "markdown", "--out", tmp_path / "out"
    finished = project.hwbench("run", "--benchmark", "bench", *flags)
    lines = finished.stdout.splitlines()
    assert (finished.returncode, lines[0]) == (1, "### Regression: 1 result got slower, by 60%")
    assert lines[-1].startswith("Regression: ")
    (plot,) = (tmp_path / "out").glob("*-change-own.png")
    assert f"Plot: {plot}" in finished.stderr
