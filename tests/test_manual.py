"""The manual's commands work as printed, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest

import hwbench
from hwbench.cli import report
from hwbench.planning.cases import make_plan
from hwbench.planning.estimates import seconds_needed
from hwbench.planning.protocol import REGISTRY
from hwbench.running.measuring import describe_machine
from hwbench.running.worker import Worker
from hwbench.store.schema import Device, Settings
from hwsuites.convergence.pretrained import locating
from hwsuites.convergence.workloads.text import python_text
from tests.finetuning import tiny
from tests.processes import CHECKOUT, SOURCE_ROOTS
from tests.suites.test_bring_your_own import write_header
from tests.synthetic import step_record, write_run

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]
PROGRAMS = "hwbench|pytest|scripts/|python"
# What needs a cluster, a repository or an interrupted run, and the test that has one.
RUN_ELSEWHERE = {
    "--ray": "fleet/test_cluster.py",
    "--resume": "fleet/test_all_devices.py",
    "--against": "pairing/test_commands.py",
    "hwbench watch": "watch/test_command.py",
    "bisect": "pairing/test_commands.py",
    "calibrate.py": "test_scripts.py",
    "--acknowledge": "tracking/test_nightly_job.py",
    "history.sh": "tracking/test_nightly_job.py",
    "gate_rates.py": "test_scripts.py",
    "check_estimate.py": "estimate/test_command.py",
    "hwbench estimate": "estimate/test_command.py",
    "gpu_check.sh": "rehearsal/test_rehearsal.py",
    "tune_kernels.py": "rehearsal/test_rehearsal.py",
    "--benchmark-only": "test_scripts.py",
    "benchmarks.gaps": "test_gaps.py",
    "pytest -n auto": "../.ci/run",
}


def printed_commands():
    found = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for block in re.findall(r"^```\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            found += re.findall(rf"^(?:{PROGRAMS}).*", block, re.MULTILINE)
    plain = (line.removeprefix("python3 scripts/bootstrap.py ") for line in found)
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in plain})


def one_quick_case(suite, selections):
    """A whole preset takes minutes. The reader's own optimizer is preferred, if there is one."""
    plan, cpu = make_plan(suite, selections), Device("", "", "cpu", 0, None, 1)

    def cost(case):
        is_unusual = case.axes.get("state_dtype", "param") != "param"
        return ":" not in case.variant, is_unusual, seconds_needed([case], cpu, plan)

    anywhere = [case for case in plan.cases if case.benchmark not in ("transfer", "offload")]
    return replace(plan, cases=[min(anywhere, key=cost)], settings=Settings(sample_s=0, power_s=0))


def forget_the_examples():
    """The next test has a copy of its own, whose benchmark must be registered again."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("benchmark", "examples"):
            del sys.modules[name]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, request):
    """With the files that the manual takes its reader to have."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    # Looking at the reader's code in this process saves the start of another.
    monkeypatch.setattr(Worker, "call", lambda _, function: function())
    for day, name in enumerate(("base", "new", "history", "hwbench-runs"), 1):
        write_run(tmp_path / name, [step_record()], run_id=f"run-{day}", day=day)
    # Drawing them all takes a minute, and the page's own tests open them all.
    (tmp_path / "results").mkdir()
    for recorded in (CHECKOUT / "results").iterdir():
        if recorded.stat().st_size < 100_000:
            shutil.copy(recorded, tmp_path / "results")
    # What a run draws is tested with the main job.
    monkeypatch.setattr(report, "write_report", lambda *_: [])
    (tmp_path / "my_pkg").mkdir()
    (tmp_path / "my_pkg/models.py").write_text("import torch\nmake = lambda: torch.nn.Linear(3, 2)")
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples")
    (tmp_path / "suite.toml").write_text('version = 1\n[[benchmark]]\nname = "softplus"')
    (tmp_path / "notes.txt").write_text(python_text(large=False), encoding="utf-8")
    if "hf://" in request.node.callspec.params["command"]:
        pytest.importorskip("transformers")
        # A tiny model with room for the manual's lengths stands in for each on the hub.
        kind = "chat" if "chat.jsonl" in request.node.callspec.params["command"] else "gpt2"
        folder = tiny.checkpoint(tmp_path, kind, positions=4096)
        chats = (json.dumps({"messages": turns}) for turns in tiny.chats())
        (tmp_path / "chat.jsonl").write_text("\n".join(chats))
        monkeypatch.setattr(locating, "_source", lambda _: folder)
    (tmp_path / "checkpoints").mkdir()
    write_header(tmp_path / "checkpoints/model.safetensors", F32=[3, 2])
    stats = {"median": 1e-3, "rounds": 1, "data": [1e-3]}
    benchmarks = [{"name": "test_it", "fullname": "test_it.py::test_it", "stats": stats}]
    (tmp_path / "out.json").write_text(
        json.dumps({"machine_info": {}, "datetime": "2026-01-01T00:00", "benchmarks": benchmarks})
    )
    with patch.dict(os.environ), patch.dict(REGISTRY):
        yield
    forget_the_examples()


def is_a_run(command):
    return command.startswith("hwbench run") and not any(part in command for part in RUN_ELSEWHERE)


@pytest.mark.parametrize("command", [*filter(is_a_run, printed_commands())])
@pytest.mark.usefixtures("readers_folder")
def test_a_run_is_planned(command, cli, monkeypatch):
    monkeypatch.setattr("hwbench.cli.request.make_plan", one_quick_case)
    monkeypatch.setattr(Worker, "describe_machine", lambda _: describe_machine())
    finished = cli(*shlex.split(command)[1:], "--dry-run")
    assert finished.returncode == 0, finished.stderr
    assert "1 case on" in finished.stdout


@pytest.mark.parametrize(
    "command",
    [pytest.param(c, marks=[pytest.mark.slow] * is_a_run(c)) for c in printed_commands()],
)
def test_a_command(command, cli, monkeypatch, request, tmp_path):
    if part := next((part for part in RUN_ELSEWHERE if part in command), None):
        assert part in (CHECKOUT / "tests" / RUN_ELSEWHERE[part]).read_text(encoding="utf-8")
        return
    if " track " in command:
        pytest.importorskip("ruptures")
    if "--published" in command:
        request.getfixturevalue("published_package")
    request.getfixturevalue("readers_folder")
    monkeypatch.setattr("hwbench.cli.request.make_plan", one_quick_case)
    # The worker finds a model by itself, so it must be given the stand-in's own folder.
    stand_in = "chat" if "chat.jsonl" in command else "gpt2"
    program, *arguments = shlex.split(re.sub(r"hf://\S+", stand_in, command))
    assert program == "hwbench"
    finished = cli(*arguments)
    assert finished.returncode == 0, finished.stderr
    if arguments[0] == "run" and "--dry-run" not in arguments:
        (path,) = re.findall(r"^Run file: (.*)", finished.stdout, re.MULTILINE)
        assert list(hwbench.load(tmp_path / path)["status"]) == ["ok"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.is_file(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_no_page_or_message_installs_this_project_by_its_name():
    """No index has it, so pip would fetch someone else's."""
    by_name = re.compile(r"""(install|add)( +-\S+)* +['"]?hw(bench|optim)|hwbench[\w-]*\[""")
    sources = (file for root in SOURCE_ROOTS[1:] for file in root.glob("hw*/**/*.py"))
    files = [*PAGES, *(CHECKOUT / "hwbench").rglob("*.py"), *sources]
    assert [file.name for file in files if by_name.search(file.read_text("utf-8"))] == []
