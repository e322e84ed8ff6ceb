"""What runs side by side, and what is printed before a run ends. A stored run is played back."""

import re
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from hwbench.analysis.answer import answer_of, settled_by
from hwbench.analysis.latest import latest_by_device
from hwbench.cli import run_files
from hwbench.running import driver, host
from hwbench.running.records import bare_record
from hwbench.running.worker import ENGINE, Failure, Machine
from hwbench.store.folders import read_runs
from hwbench.store.runfile import DEFAULT_OUT, read_run
from hwbench.store.schema import Device, Run
from tests.processes import CHECKOUT

CPU = Device("Made-up CPU", "host", "cpu", 1 << 40, None, 4)
GPUS = [replace(CPU, device_class="Made-up GPU", id=f"card{i}", spec=f"cuda:{i}") for i in (0, 1)]


def stored(suite):
    """The newest whole run of a preset among the results."""
    newest_first = sorted((CHECKOUT / "results").glob("*.jsonl"), reverse=True)
    for path in newest_first:
        with path.open(encoding="utf-8") as file:
            header = file.readline()
            if re.search(f'"suite": ?"{suite}"', header) and "--select" not in header:
                return read_run(path)
    raise LookupError(suite)


@pytest.fixture
def workers(monkeypatch):
    """They answer with stored records, and log each task with the number of living workers."""
    records = stored("quick").records

    class PlayedBack(ExitStack):
        alive, log, fails_in_a_helper = set(), [], False
        # The first groups of training wait for each other.
        meeting = threading.Barrier(1)

        def __init__(self, modules=None):
            super().__init__()
            self.is_a_helper, self.has_trained = modules is None, False
            self.alive.add(self)
            self.callback(self.alive.discard, self)

        def another(self):
            return PlayedBack()

        def describe_machine(self):
            return Machine([CPU, *GPUS], {"torch": "2.13"})

        def try_device(self, *_):
            return None

        def measure(self, task, *_):
            name = task.cases[0].benchmark
            if name == "convergence" and not self.has_trained:
                self.has_trained = True
                self.meeting.wait(60)
            self.log.append((name, task.device.threads, len(self.alive)))
            if self.is_a_helper and self.fails_in_a_helper:
                return Failure(ENGINE, "crashed", "no more processes")
            return [records.get(case.key) or bare_record(case, "skipped") for case in task.cases]

        def call(self, function):
            return function()

        def stop(self):
            pass

    monkeypatch.setattr(host, "Worker", PlayedBack)
    monkeypatch.setattr(driver, "free_host_memory", lambda: 1 << 40)
    monkeypatch.setattr("hwbench.cli.report.write_report", lambda *_: [])
    return PlayedBack


def pending():
    return [case for run in read_runs([DEFAULT_OUT]) for case in run.pending]


@pytest.mark.parametrize(("free", "together"), [(1 << 40, 4), (2 << 30, 2), (1 << 30, 1)])
def test_brief_runs_share_the_cores_and_nothing_lives_beside_a_timed_case(
    cli, workers, monkeypatch, free, together
):
    monkeypatch.setattr(driver, "free_host_memory", lambda: free)
    workers.meeting = threading.Barrier(together)
    assert cli("run", "--device", "cpu").returncode == 0
    trained = [entry[1:] for entry in workers.log if entry[0] == "convergence"]
    assert [threads for threads, _ in trained] == [1] * 6
    assert max(alive for _, alive in trained) == together
    assert {entry[1:] for entry in workers.log if entry[0] != "convergence"} == {(4, 1)}
    assert not pending()


@pytest.mark.parametrize(
    ("device", "settings", "size"),
    [("cuda", "", "brief"), ("cpu", "passes = 2", "brief"), ("cpu", "", "small")],
)
def test_a_gpu_a_run_to_compare_and_timed_training_have_one_worker(
    cli, workers, tmp_path, device, settings, size
):
    table = f'[[benchmark]]\nname = "convergence"\nworkload = "gru"\nsize = "{size}"\n'
    table += 'optimizer = "adamw"\nrecipe = "fp32"\nimpl = "hwoptim"\n'
    (tmp_path / "suite.toml").write_text(f"version = 1\n[settings]\n{settings}\n{table}")
    assert cli("run", "suite.toml", "--device", device).returncode == 0
    assert workers.log == [("convergence", 4, 1)] * 6


def test_a_helper_that_is_lost_leaves_its_group_to_be_resumed(cli, workers):
    workers.meeting, workers.fails_in_a_helper = threading.Barrier(4), True
    failed = cli("run", "--device", "cpu")
    assert failed.returncode == 1
    assert "no more processes" in failed.stderr
    assert "Use " not in failed.stderr
    assert "convergence" in {case.benchmark for case in pending()}

    workers.meeting, workers.fails_in_a_helper = threading.Barrier(1), False
    assert cli("run", "--resume", *DEFAULT_OUT.glob("*.jsonl")).returncode == 0
    assert not pending()


def test_each_finding_is_printed_once_before_the_next_subject_in_the_answers_words(cli, workers):
    finished = cli("run", "--device", "cpu")
    marks = ["Hardware ", "] training_step", "Use ", "] optimizer", "Optimizer ", "] gemm"]
    marks += ["Reduction ", "] filling"]
    places = [finished.stderr.index(mark) for mark in marks]
    assert places == sorted(places)
    assert [finished.stderr.count(mark) for mark in marks[::2]] == [1] * 4

    assert finished.stdout.splitlines()[1].startswith("Use ")
    assert "Known so far" not in finished.stdout
    early = re.findall(r"^(?:Use|Optimizer|Reduction|Hardware) .*", finished.stderr, re.M)
    assert set(early) <= set(finished.stdout.splitlines())


def test_no_group_begins_while_a_finding_is_drawn(cli, workers, monkeypatch):
    begun_meanwhile = []

    def slowly(*arguments):
        before = len(workers.log)
        time.sleep(0.02)
        begun_meanwhile.append(len(workers.log) - before)
        return settled_by(*arguments)

    monkeypatch.setattr(run_files, "settled_by", slowly)
    cli("run", "--device", "cpu")
    assert set(begun_meanwhile) == {0}


def test_the_last_subject_is_left_to_the_answer(cli, workers):
    finished = cli("run", "--device", "cpu", "--select", "benchmark=optimizer")
    assert "update alone" in finished.stdout
    assert "update alone" not in finished.stderr


def test_findings_of_several_cards_name_their_card(cli, workers):
    log = cli("run", "--device", "all").stderr
    assert set(re.findall("Known so far.*", log)) == {f"Known so far of cuda:{i}" for i in (0, 1)}


@pytest.mark.parametrize(
    "suite", ["quick", "hardware", pytest.param("full", marks=pytest.mark.slow)]
)
def test_no_benchmark_that_runs_later_changes_what_was_printed(suite):
    run = stored(suite)
    names = {case.benchmark for case in run.header.plan.cases}
    final = {statement.text for statement in answer_of(*latest_by_device([run]), str)}
    early = set()
    for last in names:
        done = {key: record for key, record in run.records.items() if record.benchmark != last}
        early |= {statement.text for statement in settled_by(Run(run.header, done), names)}
    assert early
    assert early <= final
