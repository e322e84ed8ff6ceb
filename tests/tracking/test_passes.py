"""The driver and the measuring code together, on a fake clock and with no worker process."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from hwbench import Timed, benchmark
from hwbench.errors import InputError
from hwbench.planning import protocol
from hwbench.planning.cases import make_plan
from hwbench.planning.protocol import Control, Refined, Untimed
from hwbench.planning.suite_file import read_suite
from hwbench.running import driver, measuring
from hwbench.running.driver import SharedHost
from hwbench.running.events import GroupStarted, Measured, Notice
from hwbench.running.launch import Launch, new_header
from hwbench.running.worker import Activity
from hwbench.store.runfile import append_records, create_run_file, read_run
from hwbench.store.schema import Device, Run
from hwbench.timing import clocks

SUITE = """version = 1
[settings]
passes = {passes}
sample_s = 0
[[benchmark]]
name = "kernel"
"""


class InProcessWorker:
    def __init__(self):
        self.process = 1

    def measure(self, task, _deadline, _on_wait, _on_news):
        return measuring.Bench(task.device, Activity()).measure(task)

    def stop(self):
        self.process += 1


@pytest.fixture
def project(clock, monkeypatch, tmp_path):
    """A kernel takes as many milliseconds as its buffers are new, and its control twice that."""
    for name in ("memory", "kernel"):
        monkeypatch.setitem(protocol.REGISTRY, name, None)
        del protocol.REGISTRY[name]
    monkeypatch.setattr(measuring, "CacheFlusher", lambda *_: lambda: None)
    monkeypatch.setattr(measuring, "gc", SimpleNamespace(collect=int, enable=int, disable=int))
    monkeypatch.setattr(clocks, "thread_wait", lambda: nullcontext(float))
    monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=clock))
    seen = SimpleNamespace(processes=[], untimed=0, wrong_from=math.inf, control_fails=False)
    worker = InProcessWorker()

    def age(case):
        return case.shared(
            "age", lambda: seen.processes.append(worker.process) or len(seen.processes)
        )

    def control(case):
        assert not seen.control_fails
        return Control("twice", lambda: clock.spend(2 * age(case) / 1e3))

    @benchmark(axes={})
    def memory(case):
        return Timed(run=lambda: clock.spend(1e-3), check=lambda: None, bytes_moved=1000)

    @Refined(control=control)
    @benchmark(
        axes={"impl": ["ours", "flaky", "untimed", "peer"]},
        metrics={"error": ("", "lower"), "size": ("", "neither")},
        peers=["peer"],
        ceiling="memory",
    )
    def kernel(case):
        if case["impl"] == "untimed":
            seen.untimed += 1
            return Untimed(check=dict)
        ms = age(case) * (3 if case["impl"] == "peer" else 1)

        def check():
            assert case["impl"] != "flaky" or ms < seen.wrong_from

        return Timed(run=lambda: clock.spend(ms / 1e3), check=check, bytes_moved=1000)

    def plan(text):
        (tmp_path / "suite.toml").write_text(text)
        return make_plan(read_suite(tmp_path / "suite.toml"))

    def run(passes, deadline=math.inf):
        device = Device("fake", "0", "cpu", 1, 1, torch.get_num_threads())
        begun = Run(new_header(Launch(plan(SUITE.format(passes=passes)), []), device, {}))
        path = create_run_file(tmp_path, begun.header)

        def send(event):
            if isinstance(event, Measured):
                append_records(path, event.records)
            elif isinstance(event, Notice):
                warnings.warn(event.text, stacklevel=1)
            else:
                assert isinstance(event, GroupStarted)

        outbox = SimpleNamespace(send=send, require_reader=int, wait_until_read=int)
        driver.Driver(begun, device, worker, SharedHost(1), outbox).finish(deadline)
        seen.lines = len(path.read_text().splitlines())
        return {record.axes["impl"]: record for record in read_run(path).records.values()}

    seen.run, seen.plan = run, plan
    return seen


def test_passes_have_new_buffers_share_processes_and_are_pooled(project):
    records = project.run(passes=9)
    samples = records["ours"].samples
    assert project.processes == [1, 1, 1, 2, 2, 3, 3, 4, 4]
    assert samples["pass"] == [number for number in range(1, 10) for _ in range(7)]
    assert samples["time_ms"] == pytest.approx(samples["pass"])
    assert samples["control_ms"] == pytest.approx([2 * number for number in samples["pass"]])
    assert samples["half_threads_pass"] == [number for number in range(1, 10) for _ in range(6)]
    assert samples["half_threads_time_ms"] == pytest.approx(samples["half_threads_pass"])
    assert records["ours"].details["control"] == "twice"
    found = {name: metric.value for name, metric in records["ours"].metrics.items()}
    assert (found["median_ms"], found["rounds"], found["speedup"]) == pytest.approx((5, 63, 3))
    assert "ceiling_pct" not in found
    # The header, the noise floor, and each case once.
    assert (project.lines, project.untimed) == (6, 1)


def test_one_pass_has_its_ceiling_and_no_control(project):
    record = project.run(passes=1)["ours"]
    assert set(record.samples) == {"time_ms", "ceiling_gb_per_s"}
    assert "control" not in record.details


def test_a_case_that_is_long_in_itself_is_not_repeated(project):
    lasting = replace(protocol.REGISTRY["kernel"], least_seconds=lambda case: 60)
    protocol.REGISTRY["kernel"] = lasting
    assert project.run(passes=5)["ours"].metrics["rounds"].value == 7


def test_a_case_that_fails_in_a_later_pass_keeps_no_timing(project):
    project.wrong_from = 2
    records = project.run(passes=3)
    assert (records["flaky"].status, records["flaky"].samples) == ("wrong", {})
    assert set(records["ours"].samples["pass"]) == {1, 2, 3}


def test_a_budget_keeps_the_passes_that_were_made(project):
    record = project.run(passes=9, deadline=0.5)["ours"]
    assert record.status == "ok"
    assert 1 <= max(record.samples["pass"]) < 9


def test_a_control_that_fails_costs_no_case(project):
    project.control_fails = True
    with pytest.warns(UserWarning, match="goes on without"):
        record = project.run(passes=2)["ours"]
    assert (record.status, "control_ms" in record.samples) == ("ok", False)


def test_a_suites_thresholds_go_into_its_plan(project):
    plan = project.plan(SUITE.format(passes=1) + "[Thresholds.Kernel]\nMedian_ms = 8\nerror = inf")
    assert plan.thresholds == {"kernel": {"median_ms": 8, "error": math.inf}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[thresholds]\nmedian_ms = 8", "a table for each benchmark"),
        ("[thresholds.kernal]\nerror = 8", "did you mean 'kernel'"),
        ("[thresholds.kernel]\nsize = 8", "unknown metric of kernel 'size'"),
        ("[thresholds.kernel]\nerror = '8%'", "must be a percentage"),
        ("[thresholds.kernel]\nerror = nan", "must be a percentage"),
        ("[thresholds.kernel]\nerror = 1\nERROR = 2", "given twice"),
    ],
)
def test_mistakes_in_thresholds(project, text, message):
    with pytest.raises(InputError, match=message):
        project.plan(SUITE.format(passes=1) + text)
