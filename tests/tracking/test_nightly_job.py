"""Several nights of the workflow's own `run` steps, in fresh clones of a temporary repository."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import datetime, timedelta

import pytest

from hwbench.store.folders import read_runs
from hwbench.store.schema import Commit, Metric
from tests.page.content import content_in
from tests.pairing.projects import SUITE, Project, benchmark, kernel
from tests.processes import CHECKOUT, environment
from tests.tracking.made_up import write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the workflow runs in bash")

yaml = pytest.importorskip("yaml")
pytest.importorskip("ruptures")

WORKFLOW = CHECKOUT / ".github" / "workflows" / "nightly.yml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]
JOBS |= yaml.safe_load(WORKFLOW.with_name("pull-request.yml").read_text())["jobs"]
# In place of the one that installs. It also puts one short case in the preset's place.
BOOTSTRAP = f"""
import os, sys
own = ["tiny.toml", "--benchmark", "bench"]
arguments = [part for word in sys.argv[1:] for part in (own if word == "nightly" else [word])]
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", *arguments])
"""


class Repository:
    def __init__(self, folder):
        self.folder, self.clones = folder, 0
        self.variables = environment(
            GIT_CONFIG_GLOBAL=os.devnull,
            GIT_CONFIG_NOSYSTEM="1",
            DEVICE="cpu",
            GITHUB_STEP_SUMMARY="summary.md",
            GITHUB_OUTPUT="outputs",
        )
        self.must("git init -q --bare -b main origin", folder)
        seed = self.clone()
        (seed / "scripts").mkdir()
        for script in ("history.sh", "confirm_alarms.py"):
            shutil.copy(CHECKOUT / "scripts" / script, seed / "scripts")
        (seed / "scripts" / "bootstrap.py").write_text(BOOTSTRAP)
        self.seed = Project(seed)
        self.push({"tiny.toml": SUITE, "bench.py": benchmark("a"), "kernel.py": kernel()})

    def push(self, files):
        commit = self.seed.commit(files)
        self.seed.git("push", "-q", "origin", "HEAD:main")
        return commit

    def shell(self, command, cwd):
        arguments = ["bash", "-e", "-c", command]
        return subprocess.run(
            arguments, cwd=cwd, env=self.variables, capture_output=True, text=True
        )

    def must(self, command, cwd):
        finished = self.shell(command, cwd)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def clone(self, job="measure"):
        self.clones += 1
        depth = JOBS[job]["steps"][0].get("with", {}).get("fetch-depth", 1)
        shallow = f"--depth {depth}" if depth else ""
        self.must(f"git clone -q {shallow} file://$PWD/origin {self.clones}", self.folder)
        return self.folder / str(self.clones)

    def play(self, job, clone, steps=None):
        commands = [step["run"] for step in JOBS[job]["steps"] if "run" in step]
        return [self.shell(command, clone).returncode for command in commands[:steps]]

    def history(self):
        return self.must("git ls-tree --name-only hwbench-history", self.folder / "origin").split()


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def later(run, days, commit, error_factor):
    """What the measuring job would hand over on another night."""
    started = datetime.fromisoformat(run.header.started) + timedelta(days=days)
    changes = {"run_id": f"day-{days}-cpu", "commit": Commit(commit, False)}
    ((key, record),) = run.records.items()
    error = Metric(error_factor * record.metrics["error"].value, "", "lower")
    return replace(
        run,
        header=replace(run.header, started=started.isoformat(), **changes),
        records={key: replace(record, metrics=record.metrics | {"error": error})},
    )


@pytest.mark.slow
def test_a_confirmed_regression_fails_the_job_until_it_is_acknowledged(repository):
    clone = repository.clone()
    assert repository.play("measure", clone) == [0]
    assert repository.play("track", clone, steps=2) == [0, 0]
    (first,) = read_runs([clone / "hwbench-runs"])
    assert first.header.commit.id == repository.must("git rev-parse HEAD", clone).strip()

    def night(days, steps):
        clone = repository.clone()
        write(clone / "hwbench-runs", later(first, days, newest, error_factor=2))
        return clone, repository.play("track", clone, steps)

    def confirmation():
        clone = repository.clone("confirm")
        return repository.play("confirm", clone), (clone / "summary.md").read_text()

    newest = repository.push({"notes": "The code is as it was."})
    clone, statuses = night(1, steps=None)
    assert (statuses, (clone / "outputs").read_text()) == ([0, 0, 0], "alarm=1\n")
    summary = (clone / "summary.md").read_text()
    assert f"{first.header.commit.id[:10]} -> {newest[:10]}" in summary
    statuses, said = confirmation()
    assert (statuses, "not confirmed: the machine's" in said) == ([0, 0], True)

    culprit = repository.push({"kernel.py": kernel(error={"a": 2e-7})})
    repository.push({})
    statuses, said = confirmation()
    assert (statuses, f"The first bad commit is {culprit[:10]}" in said) == ([0, 1], True)

    page = clone / JOBS["track"]["steps"][-1]["with"]["path"] / "index.html"
    assert "day-1-cpu" in content_in(page.read_text())["runs"]

    manual = (CHECKOUT / "docs" / "regressions.md").read_text()
    (commands,) = re.findall(r"```sh\n(scripts/history.sh pull\n.*?)```", manual, re.DOTALL)
    (own_id,) = re.findall(r"^\| `?([0-9a-f]{8})`? \| new ", summary, re.MULTILINE)
    commands = re.sub(r"--acknowledge \w+", f"--acknowledge {own_id}", commands)
    repository.must(commands.replace("hwbench track", f"{sys.executable} -m hwbench track"), clone)

    clone, statuses = night(2, steps=2)
    assert (statuses, (clone / "outputs").read_text()) == ([0, 0], "alarm=0\n")
    assert "acknowledged" in (clone / "summary.md").read_text()
    assert len(repository.history()) == 4


@pytest.mark.slow
def test_a_pull_request_gets_the_report_as_its_summary(repository):
    repository.push({"kernel.py": kernel({"a": 1.1})})
    clone = repository.clone("against-base")
    assert repository.play("against-base", clone) == [1]
    assert (clone / "summary.md").read_text().startswith("### Regression")
    assert len(list((clone / JOBS["against-base"]["steps"][-1]["with"]["path"]).glob("2*"))) == 3


def test_a_job_that_is_run_again_publishes_its_own_page():
    name = JOBS["track"]["steps"][-1]["with"]["name"]
    assert "github.run_attempt" in name
    assert JOBS["track"]["outputs"]["page-name"] == name
    assert "track.outputs.page-name" in JOBS["publish"]["steps"][0]["with"]["artifact_name"]


def test_two_first_nights_that_race_both_keep_their_runs(repository):
    clones = repository.clone(), repository.clone()
    for number, clone in enumerate(clones):
        repository.must("scripts/history.sh pull", clone)
        (clone / "hwbench-history" / f"{number}.jsonl").write_text(str(number))
    for clone in clones:
        repository.must("scripts/history.sh push", clone)
    assert repository.history() == ["0.jsonl", "1.jsonl"]


def test_a_remote_out_of_reach_is_not_taken_for_an_empty_history(repository):
    clone = repository.clone()
    shutil.rmtree(repository.folder / "origin")
    finished = repository.shell("scripts/history.sh pull", clone)
    assert (finished.returncode, "cannot reach" in finished.stderr) == (2, True)
    assert not (clone / "hwbench-history").exists()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_actionlint_accepts_the_workflows():
    workflows = WORKFLOW.parent.glob("*.yml")
    finished = subprocess.run(["actionlint", *workflows], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "")


def test_no_workflow_or_page_uses_an_action_that_needs_node_20():
    oldest = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "download-artifact": 7}
    oldest |= {"upload-pages-artifact": 5, "deploy-pages": 5, "cache": 5}
    files = [*WORKFLOW.parent.glob("*.yml"), *(CHECKOUT / "docs").glob("*.md")]
    text = "".join(file.read_text("utf-8") for file in files)
    used = set(re.findall(r"uses: (?:actions/)?(\S+)@v?(\w+)", text))
    assert {action for action, _ in used} == oldest.keys()
    assert [action for action, major in used if int(major) < oldest[action]] == []
