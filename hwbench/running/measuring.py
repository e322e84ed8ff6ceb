"""Measure one group, inside the worker: check each case alone, then sample them together."""

import gc
import random
import statistics
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from hwbench.hardware.device import cache_bytes, card_of, free_memory
from hwbench.planning.cases import expand
from hwbench.planning.estimates import memory_shortfall
from hwbench.planning.protocol import REGISTRY, Case
from hwbench.planning.suite_file import grid_of
from hwbench.running.records import Checked, noise_record, probe_rates, timed_record, with_speedups
from hwbench.running.switches import current_switches, switched_to
from hwbench.running.tasks import CEILING, ENGINE, Activity, Failure, GroupTask, bare_record
from hwbench.store.schema import Device, Metric, PlannedCase, Record, Settings, Status
from hwbench.timing.cache import CacheFlusher
from hwbench.timing.clocks import Clock, CpuClock, CudaClock
from hwbench.timing.contention import CpuWait
from hwbench.timing.memory import peak_extra_bytes
from hwbench.timing.sampling import Reading, sample_interleaved

_CHOOSING_A_PROBE = Settings(sample_s=0)


class _WrongResultError(Exception):
    pass


class Bench:
    """A device with its clock, its cache flusher and its best ceiling probes."""

    def __init__(self, device: Device, activity: Activity) -> None:
        self._device, self._activity = device, activity
        torch.set_num_threads(device.threads)
        self._clock: Clock = CpuClock()
        if device.spec != "cpu":
            torch.cuda.set_device(device.spec)
            self._clock = CudaClock(card_of(device.spec))
        self._flush = CacheFlusher(device.spec, cache_bytes(device.spec))
        self._probes: dict[str, Checked] = {}

    def measure(self, task: GroupTask) -> list[Record] | Failure:
        try:
            return self._measure(task)
        except _WrongResultError as error:
            return Failure(self._activity.culprit, "wrong", str(error) or "the check failed")
        except Exception as error:
            no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
            no_memory = no_memory or "can't allocate memory" in str(error)
            status: Status = "oom" if no_memory else "crashed"
            return Failure(self._activity.culprit, status, f"{type(error).__name__}: {error}")

    def _measure(self, task: GroupTask) -> list[Record]:
        # Optimizers hold their tensors in reference cycles, which would outlive the last group.
        gc.collect()
        first = task.cases[0]
        ceiling = REGISTRY[first.benchmark].ceiling
        probe = None
        # What a warm cache serves is not memory bandwidth.
        if ceiling and task.with_ceiling and first.axes["cache"] == "cold":
            probe = self._best_probe(ceiling)

        passed, records = self._check_all(task.cases)
        if not passed:
            return records
        twins = passed[:1] if task.with_noise else []
        cpu_wait = CpuWait()
        readings = self._sample([*passed, *twins, *([probe] if probe else [])], task.settings)
        if (waited := cpu_wait.percent_of(self._device.threads)) is not None:
            for checked in passed:
                checked.metrics["cpu_wait_pct"] = Metric(waited, "%", "lower")
        rates = probe_rates(probe, readings[-1]) if probe else None
        timed = [
            timed_record(c, series, rates) for c, series in zip(passed, readings, strict=False)
        ]
        records += with_speedups(timed)
        if twins:
            records.append(noise_record(timed[0], readings[len(passed)]))
        return records

    def _check_all(
        self, cases: list[PlannedCase], culprit: int | None = None
    ) -> tuple[list[Checked], list[Record]]:
        """The cases that passed, and the records of those that cannot run here."""
        passed, left_out = [], []
        shared: dict[Hashable, Any] = {}
        free = free_memory(self._device.spec)
        for index, case in enumerate(cases):
            self._activity.enter(index if culprit is None else culprit)
            if shortfall := memory_shortfall(case, self._device, free):
                left_out.append(bare_record(case, "skipped", shortfall))
                continue
            try:
                passed.append(self._check(case, shared))
            except NotImplementedError as error:
                left_out.append(bare_record(case, "unsupported", str(error) or "not implemented"))
        self._activity.enter(ENGINE)
        return passed, left_out

    def _check(self, planned: PlannedCase, shared: dict[Hashable, Any]) -> Checked:
        benchmark, culprit = REGISTRY[planned.benchmark], self._activity.culprit
        case = Case(planned.axes, self._device.spec, _shared=shared)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(case.seed)
        with switched_to(current_switches()):
            timed = benchmark.set_up(case)
            switches = current_switches()
            self._activity.enter(culprit)
            try:
                values = timed.check()
            except AssertionError as error:
                raise _WrongResultError(error) from error
            if values is None:
                values = {}
            elif not isinstance(values, Mapping):
                raise TypeError("a check must assert, and return None or a dict of metrics")
            self._activity.enter(culprit)
            timed.before()
            peak = peak_extra_bytes(timed.run, case.device)
            if case.device != "cpu":
                # A GPU reports a fault late, when another case would get the blame.
                torch.cuda.synchronize()

        if undeclared := sorted(values.keys() - benchmark.metrics.keys()):
            raise ValueError(f"declare {undeclared} in benchmark(metrics=...)")
        found = {name: Metric(float(v), *benchmark.metrics[name]) for name, v in values.items()}
        found["peak_extra_bytes"] = Metric(peak, "B", "lower")
        return Checked(culprit, planned, timed, switches, found)

    def _best_probe(self, name: str) -> Checked:
        if name not in self._probes:
            self._activity.enter(CEILING)
            probes, left_out = self._check_all(expand(grid_of(REGISTRY[name], {})), CEILING)
            self._activity.enter(CEILING)
            if not probes:
                raise RuntimeError(left_out[0].reason)
            tried = zip(probes, self._sample(probes, _CHOOSING_A_PROBE), strict=True)
            self._probes[name], _ = max(
                tried, key=lambda pair: statistics.median(probe_rates(*pair))
            )
        return self._probes[name]

    def _sample(self, cases: list[Checked], settings: Settings) -> list[list[Reading]]:
        readings = sample_interleaved([partial(self._read, case) for case in cases], settings)
        self._activity.enter(ENGINE)
        return readings

    def _read(self, checked: Checked) -> Reading:
        timed = checked.timed

        def prepare() -> None:
            timed.before()
            if checked.case.axes["cache"] == "cold":
                # With the device's own thread count, so that every core's cache is flushed.
                with switched_to(engine_switches):
                    self._flush()
            else:
                timed.run()
                timed.before()

        engine_switches = current_switches()
        self._activity.enter(checked.culprit)
        # A collection would charge one case for the garbage of all.
        gc.disable()
        try:
            with switched_to(checked.switches):
                return self._clock.measure(timed.run, prepare)
        finally:
            gc.enable()
