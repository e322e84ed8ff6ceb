"""Arrange a device's training runs by task, configuration and learning rate."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from hwbench.grouping import grouped
from hwbench.results.result import DeviceResults, Result
from hwsuites.convergence.recipes import USUAL_EPS

_AXES = ("optimizer", "recipe", "impl", "mode", "seed")
_AT_DEFAULT = {"mode": "strict", "eps": USUAL_EPS, "size": "small", "steps": "usual"}


@dataclass(frozen=True)
class Runs:
    """Runs of one configuration on one task."""

    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def name(self) -> str:
        return configuration_name(self.first)

    @property
    def emulated(self) -> bool:
        return not self.first.measured

    @property
    def disturbed(self) -> bool:
        return any(result.disturbed for result in self.results)

    @property
    def lr(self) -> float:
        return self.first.number("lr")

    @property
    def at_its_own_rate(self) -> str:
        """To follow the name of runs at one rate, where that is not the rate of their group."""
        rate = self.first.number("own_lr")
        return f" (at lr {rate:g})" if rate > 0 and rate != self.lr else ""

    def by_lr(self) -> list["Runs"]:
        """The highest rate first."""
        parts = map(Runs, grouped(self.results, lambda r: r.number("lr")).values())
        return sorted(parts, key=lambda part: -part.lr)

    def having(self, outcome: str) -> list[Result]:
        return [result for result in self.results if result.values.get("outcome") == outcome]

    @property
    def strays(self) -> list[Result]:
        """Those that trained, but to another loss than fp32's."""
        return [*self.having("degraded"), *self.having("better")]

    def retraces(self, other: "Runs") -> bool:
        """Whether each run has the loss curve of the other's run on the same seed and rate."""

        def curve(result: Result) -> list[float]:
            # A run that died at once has too short a curve to tell anything.
            return [] if result.number("nonfinite") else result.record.curves["held_out_loss"]

        theirs = {result.group: curve(result) for result in other.results}
        return all(curve(r) and theirs.get(r.group) == curve(r) for r in self.results)

    def numbers(self, name: str) -> list[float]:
        """The finite ones."""
        return [value for r in self.results if not math.isnan(value := r.number(name))]

    def median(self, name: str) -> float:
        """Infinite values count, as a target that was never reached must."""
        values = [r.values.get(name) for r in self.results]
        known = [v for v in values if isinstance(v, int | float) and not math.isnan(v)]
        return statistics.median(known) if known else math.nan

    def mean(self, name: str) -> float:
        return statistics.fmean(self.numbers(name) or [math.nan])


@dataclass(frozen=True)
class TaskRuns:
    """Runs that may be compared: of one model, on the same data, by the same update rule."""

    name: str
    configurations: list[Runs]

    @property
    def results(self) -> list[Result]:
        return [result for runs in self.configurations for result in runs.results]


def steps_to(target: float, steps: Sequence[float], losses: Sequence[float]) -> float:
    """Interpolated between evaluations, and infinite if it never gets there."""
    for (step, loss), (later, lower) in pairwise(zip(steps, losses, strict=True)):
        if loss > target >= lower:
            return step + (later - step) * (loss - target) / (loss - lower)
    return math.inf


def configuration_name(result: Result, *, without: str = "") -> str:
    axes = [axis for axis in ("recipe", "impl", "mode", "eps", "gpu") if axis != without]
    return _spelt(result, axes)


def _spelt(result: Result, axes: Iterable[str]) -> str:
    values = {axis: result.values.get(axis) for axis in axes}
    return " ".join(
        value if isinstance(value, str) else f"{axis}={value:g}"
        for axis, value in values.items()
        if value not in (None, _AT_DEFAULT.get(axis))
    )


def _is_whole(result: Result) -> bool:
    """A file that was edited by hand may lack what every run records."""
    steps, losses = (result.record.curves.get(name, []) for name in ("step", "held_out_loss"))
    named = all(axis in result.record.axes for axis in _AXES)
    has_numbers = all(result.number(name) >= 0 for name in ("lr", "eps", "nonfinite"))
    return named and has_numbers and len(steps) == len(losses) > 0


def tasks_of(device: DeviceResults) -> list[TaskRuns]:
    def identity(result: Result) -> tuple[str, object, int]:
        name = _spelt(result, ("workload", "size", "optimizer", "steps"))
        return name, result.values.get("data_digest"), result.record.method_version

    tasks = grouped(filter(_is_whole, device.passed("convergence")), identity)
    namesakes = Counter(name for name, *_ in tasks)
    return [
        TaskRuns(
            f"{name} (data {digest})" if namesakes[name] > 1 else name,
            list(map(Runs, grouped(results, configuration_name).values())),
        )
        for (name, digest, _), results in tasks.items()
    ]
