"""Arrange training runs by task, configuration and rate, and judge whether they match fp32's."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from hwbench.grouping import grouped
from hwbench.results.result import LEVEL, DeviceResults, Result, Speed
from hwbench.results.specs import interval_names
from hwbench.store.schema import FAILURES, CaseKey, Record
from hwbench.wording import counted, first_few, significant, span_of
from hwsuites.convergence.recipes import USUAL_EPS
from hwsuites.convergence.report import words

LEAST_SEEDS, LEAST_RATES = 3, 2
_NOTABLE_PCT = 1
_AXES = ("optimizer", "recipe", "impl", "mode", "seed")
_AT_DEFAULT = {"mode": "strict", "eps": USUAL_EPS, "size": "small", "steps": "usual"}
# Threads that wait for a core can make equal steps look a fifth apart, in every round.
_PLAIN_GAIN = 1.5
# A held-out loss that rises by this share of itself has not just stood still.
PLAIN_RISE = 0.1
_FEW_LOST_PCT, _MOST_LOST_PCT = 10, 50


class Verdict(NamedTuple):
    kind: Literal["matches", "rejected", "undecided"]
    reason: str


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs that are taken together: usually those of one configuration on one task."""

    results: list[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def name(self) -> str:
        return configuration_name(self.first)

    @property
    def labelled_name(self) -> str:
        return f"{self.name} (emulated)" if self.emulated else self.name

    @property
    def emulated(self) -> bool:
        return not self.first.measured

    @property
    def disturbed(self) -> bool:
        return any(result.disturbed for result in self.results)

    @property
    def is_plain_fp32(self) -> bool:
        return words.is_plain(self.first, "fp32")

    @property
    def lr(self) -> float:
        return self.first.number("lr")

    @property
    def at_its_own_rate(self) -> str:
        """Words to follow the name of runs at one rate, where that is not their group's rate."""
        rate = self.first.number("own_lr")
        return f" (at lr {rate:g})" if rate > 0 and rate != self.lr else ""

    @cached_property
    def by_lr(self) -> list["Runs"]:
        """The highest rate first."""
        parts = map(Runs, grouped(self.results, lambda r: r.number("lr")).values())
        return sorted(parts, key=lambda part: -part.lr)

    def having(self, *outcomes: str) -> list[Result]:
        return [result for result in self.results if result.values.get("outcome") in outcomes]

    @property
    def died(self) -> list[Result]:
        return self.having("non-finite")

    @property
    def deaths_by_cause(self) -> Iterable[list[Result]]:
        return grouped(self.died, lambda result: result.values.get("nan_cause")).values()

    def numbers(self, name: str) -> list[float]:
        """List a metric's finite values."""
        return [value for r in self.results if not math.isnan(value := r.number(name))]

    def median(self, name: str) -> float:
        """Take the median, in which a target that was never reached counts as infinite."""
        values = [r.values.get(name) for r in self.results]
        known = [v for v in values if isinstance(v, int | float) and not math.isnan(v)]
        return statistics.median(known) if known else math.nan

    def mean(self, name: str) -> float:
        return statistics.fmean(self.numbers(name) or [math.nan])

    @property
    def excesses_pct(self) -> list[float]:
        return self.numbers("loss_excess_pct")

    @property
    def worst_excess(self) -> str:
        """Rounded up to a hundredth of a percent."""
        return f"{max(1, math.ceil(100 * max(map(abs, self.excesses_pct)) - 1e-9)) / 100:.2f}%"

    def speedup(self, metric: str = "speedup", *, disturbed: bool = False) -> Speed | None:
        """Sum up its times, if it has any. Emulations have none, and disturbed ones stay apart."""
        timed = Runs([r for r in self.results if r.measured and r.disturbed == disturbed])
        if not (ratios := timed.numbers(metric)):
            return None
        # One run has no range, so its own interval stands in.
        ends = ratios if len(ratios) > 1 else list(map(timed.mean, interval_names(metric)))
        return Speed(statistics.median(ratios), min(ends), max(ends))

    def is_probably_faster(self, speed: Speed) -> bool:
        """Judge a disturbed speed. A small gain counts only from rounds on cores that were free."""
        had_free_cores = all("ratio_threads" in result.values for result in self.results)
        return speed.median >= _PLAIN_GAIN or (had_free_cores and speed.beats(LEVEL))

    @property
    def fp32_losses(self) -> tuple[float, float]:
        """The mean held-out loss of its paired fp32 runs, before and after."""
        firsts = [result.record.curves["held_out_loss"][0] for result in self.results]
        return statistics.fmean(firsts), self.mean("control_loss")

    @property
    def telling_rates(self) -> list["Runs"]:
        """Its runs by rate, but for those at which a user's model does not learn in fp32."""
        if not words.is_users_model(self.first):
            return self.by_lr
        # Where fp32 goes NaN, `_doubt` says so.
        ends = {rate: rate.fp32_losses for rate in self.by_lr}
        return [rate for rate, end in ends.items() if has_learnt(*end) or math.isnan(end[1])]

    @property
    def bad_seeds(self) -> list[Result]:
        return [result for rate in self.telling_rates for result in rate.having("degraded")]

    @property
    def worst_seed(self) -> float:
        """How far the worst of its bad seeds ended above fp32's loss, in percent."""
        return max(Runs(self.bad_seeds).excesses_pct, key=abs, default=0.0)

    @cached_property
    def verdict(self) -> Verdict:
        if reason := next(filter(None, map(_nan_reason, self.by_lr)), None):
            return Verdict("rejected", reason)
        if not (rates := self.telling_rates):
            return Verdict("undecided", "this job did not learn, even in fp32")
        for failure in (_divergence_reason, _degradation_reason):
            if reason := next(filter(None, map(failure, rates)), None):
                return Verdict("rejected", reason)
        if reason := next(filter(None, map(_doubt, rates)), None):
            return Verdict("undecided", reason)
        if len(self.by_lr) < LEAST_RATES and not words.has_its_own_rate(self.first):
            return Verdict("undecided", f"it ran at 1 learning rate, and needs {LEAST_RATES}")
        if not any(map(_fp32_learns, self.by_lr)):
            return Verdict("undecided", "fp32 itself learns nothing at these rates")
        lost = self.median("lost_updates_pct")
        if (
            words.has_its_own_rate(self.first)
            and words.is_pure(self.first)
            and lost > _FEW_LOST_PCT
        ):
            # Adapters begin at zero, where even bf16 can hold a small update.
            return Verdict(
                "undecided", f"it matches, but rounding loses {lost:.0f}% of its updates"
            )
        return Verdict("matches", f"no run's loss is more than {self.worst_excess} from fp32's")

    @property
    def matches(self) -> bool:
        return self.verdict.kind == "matches"

    @property
    def is_rejected(self) -> bool:
        return self.verdict.kind == "rejected"

    @property
    def strays(self) -> bool:
        """Whether a seed trains to another loss, or enough seeds still leave room for that."""
        rates = (rate for rate in self.by_lr if len(rate.excesses_pct) >= LEAST_SEEDS)
        return bool(self.having("degraded", "better")) or any(map(_scatter, rates))


@dataclass(frozen=True)
class TaskRuns:
    """Runs that may be compared: of one model, on the same data, by the same update rule."""

    name: str
    configurations: list[Runs]

    @property
    def first(self) -> Result:
        return self.configurations[0].first

    @property
    def results(self) -> list[Result]:
        return [result for runs in self.configurations for result in runs.results]

    @property
    def at_each_rate(self) -> list[Runs]:
        return [part for runs in self.configurations for part in runs.by_lr]


def tasks_of(device: DeviceResults) -> list[TaskRuns]:
    def identity(result: Result) -> tuple[str, object, int]:
        name = _spelt(result, ("workload", "size", "optimizer", "steps"))
        return name, result.values.get("data_digest"), result.record.method_version

    results = [*device.passed("convergence"), *_misses_before_a_crash(device)]
    tasks = grouped(filter(_is_whole, results), identity)
    namesakes = Counter(name for name, *_ in tasks)
    return [
        TaskRuns(
            f"{name} (data {digest})" if namesakes[name] > 1 else name,
            list(map(Runs, grouped(results, configuration_name).values())),
        )
        for (name, digest, _), results in tasks.items()
    ]


def _misses_before_a_crash(device: DeviceResults) -> list[Result]:
    """Find the runs that missed fp32's loss, and whose repeat ended before it could clear them."""
    passes = (r for each in device.sampled_together for r in each if r.built_in == "convergence")
    last = (own[0] for own in grouped(passes, lambda r: (r.group, r.case.variant)).values())
    return [r for r in last if r.since in FAILURES and r.values.get("outcome") != "matches"]


def _is_whole(result: Result) -> bool:
    """Whether it has what every run records, which a file that was edited by hand may lack."""
    steps, losses = (result.record.curves.get(name, []) for name in ("step", "held_out_loss"))
    named = all(axis in result.record.axes for axis in _AXES)
    has_numbers = all(result.number(name) >= 0 for name in ("lr", "eps", "nonfinite"))
    return named and has_numbers and len(steps) == len(losses) > 0


def configuration_name(result: Result, *, without: str = "") -> str:
    return _spelt(result, (a for a in ("recipe", "impl", "mode", "eps", "gpu") if a != without))


def _spelt(result: Result, axes: Iterable[str]) -> str:
    return " ".join(
        value if isinstance(value, str) else f"{axis}={value:g}"
        for axis in axes
        if (value := result.values.get(axis)) not in (None, _AT_DEFAULT.get(axis))
    )


def failure_in_brief(runs: Runs) -> str:
    """Say why runs are rejected, counting over all their seeds and rates."""
    total = counted(len(runs.results), "run")
    if died := runs.died:
        steps = Runs(died).numbers("nan_step") or Runs(died).numbers("loss_nan_step")
        when = f" at step {span_of(steps)}" if steps else ""
        return f"NaN{when} in {len(died)} of {total} ({words.cause_in_brief(died[0])})"
    if diverged := runs.having("diverged"):
        return f"diverges with no NaN in {len(diverged)} of {total}{_mechanism(Runs(diverged))}"
    worst = max(runs.by_lr, key=lambda rate: abs(statistics.fmean(rate.excesses_pct or [0])))
    mean = worst.mean("loss_excess_pct")
    side = "above" if mean > 0 else "below"
    return f"the loss ends {abs(mean):.1f}% {side} fp32's at lr {worst.lr:g}{_mechanism(worst)}"


def on_the_others(runs: list[Result], naming: Callable[[Result], str]) -> str:
    """Write the sentence that follows a count of matching runs, if any do not match."""
    strays = (result for result in runs if result.values.get("outcome") != "matches")
    names = list(dict.fromkeys(f"{naming(r)} is {r.values.get('outcome')}" for r in strays))
    return f" Of the others, {first_few(names, 3)}." if names else ""


def _share(some: Sequence[Result], runs: Runs) -> str:
    return f"{len(some)} of {counted(len(runs.results), 'seed')} at lr {runs.lr:g}"


def _nan_reason(runs: Runs) -> str | None:
    died = runs.died
    return f"non-finite in {_share(died, runs)}: {words.autopsy(died[0])}" if died else None


def _divergence_reason(runs: Runs) -> str | None:
    if not (diverged := runs.having("diverged")):
        return None
    loss, fp32_loss, weight = (
        significant(Runs(diverged).median(name))
        for name in ("final_loss", "control_loss", "largest_weight")
    )
    return (
        f"diverged without a NaN in {_share(diverged, runs)}: loss {loss} against fp32's "
        f"{fp32_loss}, weights up to {weight}{_mechanism(Runs(diverged))}"
    )


def _degradation_reason(runs: Runs) -> str | None:
    """Reject only where the seeds agree. A chaotic run strays both ways, which proves nothing."""
    degraded, excesses, margin = runs.having("degraded"), runs.excesses_pct, runs.mean("margin_pct")
    if not (degraded and excesses and (min(excesses) > margin or max(excesses) < -margin)):
        return None
    mean, seeds = statistics.fmean(excesses), _share(degraded, runs)
    # Of a job's few seeds, all may stray the same way by chance.
    is_explained = runs.median("lost_updates_pct") > _MOST_LOST_PCT
    if (
        words.has_its_own_rate(runs.first)
        and not is_explained
        and abs(mean) - _reach(excesses) <= margin
    ):
        return None
    side = "above fp32's" if mean > 0 else "below fp32's, so it does not follow the same rule"
    return f"degraded in {seeds}: the loss is {abs(mean):.1f}% {side}{_mechanism(runs)}"


def _mechanism(runs: Runs) -> str:
    if names := runs.first.values.get("in_no_optimizer"):
        return f"; these parameters are in no optimizer: {names}"
    if (underflowed := runs.median("underflowed_pct")) > _NOTABLE_PCT:
        return f"; {underflowed:.0f}% of the second moments have underflowed"
    if (lost := runs.median("lost_updates_pct")) > _NOTABLE_PCT:
        return f"; rounding loses {lost:.0f}% of the updates"
    return ""


def _doubt(runs: Runs) -> str | None:
    excesses, margin = runs.excesses_pct, runs.mean("margin_pct")
    if len(excesses) < len(runs.results):
        return f"fp32 itself fails at lr {runs.lr:g}"
    if (count := len(excesses)) < LEAST_SEEDS and not runs.having("degraded"):
        return f"it has {counted(count, 'seed')} at lr {runs.lr:g}, and needs {LEAST_SEEDS}"
    if stray := runs.having("degraded", "better"):
        agree = min(excesses) > margin or max(excesses) < -margin
        why = "that may be chance" if agree else "the seeds disagree"
        spread = f"{min(excesses):+.1f}% to {max(excesses):+.1f}%"
        strays = f"{_share(stray, runs)} are over {margin:.2g}% from fp32's loss"
        return f"{strays}, and {why} ({spread})"
    return _scatter(runs)


def _scatter(runs: Runs) -> str | None:
    """Run two one-sided t-tests at 5%, on the paired differences, against the margin."""
    mean, reach = statistics.fmean(runs.excesses_pct), _reach(runs.excesses_pct)
    if abs(mean) + reach > runs.mean("margin_pct"):
        remedy = "" if words.has_its_own_rate(runs.first) else ": add seeds"
        return f"at lr {runs.lr:g} its loss may differ by {mean:+.1f}% ± {reach:.1f}%{remedy}"
    return None


def _reach(excesses: Sequence[float]) -> float:
    """Give half the width of the mean's 90% t-interval."""
    from scipy.special import stdtrit

    if (count := len(excesses)) < 2:
        return math.inf
    return float(stdtrit(count - 1, 0.95)) * statistics.stdev(excesses) / math.sqrt(count)


def _fp32_learns(runs: Runs) -> bool:
    """Whether it beats the trivial predictor, or without one the untrained model."""
    beaten = runs.mean("trivial_loss")
    first, last = runs.fp32_losses
    return has_learnt(first if math.isnan(beaten) else beaten, last)


def has_learnt(first_loss: float, last_loss: float) -> bool:
    return last_loss < first_loss - abs(first_loss) * _NOTABLE_PCT / 100


def is_settled(seeds: Sequence[Record]) -> bool:
    """Whether these runs of a recipe rule it out, so that more seeds would be a waste.

    One miss may be chance, unless rounding explains it.
    """
    misses = [run for run in seeds if run.details["outcome"] not in ("matches", "better")]
    lost = (run.metrics.get("lost_updates_pct") for run in misses)
    is_explained = any(each and (each.value or 0) > _MOST_LOST_PCT for each in lost)
    return (
        is_explained or len(misses) > 1 or any(r.details["outcome"] != "degraded" for r in misses)
    )


def steps_to(target: float, steps: Sequence[float], losses: Sequence[float]) -> float:
    """Interpolate between evaluations. A run that never gets there takes infinitely many."""
    for (step, loss), (later, lower) in pairwise(zip(steps, losses, strict=True)):
        if loss > target >= lower:
            return step + (later - step) * (loss - target) / (loss - lower)
    return math.inf


def binomial_interval_pct(events: int, trials: int) -> tuple[float, float]:
    """Give Clopper and Pearson's exact 95% interval."""
    from scipy.special import betaincinv

    low = betaincinv(events, trials - events + 1, 0.025) if events else 0.0
    high = betaincinv(events + 1, trials - events, 0.975) if events < trials else 1.0
    return 100 * float(low), 100 * float(high)


def incidences(records: Iterable[Record]) -> dict[CaseKey, dict[str, float]]:
    """Add columns to each training run, which no record holds: other seeds may come later."""
    runs = (r for r in records if r.built_in == "convergence" and "nonfinite" in r.metrics)
    alike = grouped(runs, lambda run: frozenset(x for x in run.axes.items() if x[0] != "seed"))
    columns: dict[CaseKey, dict[str, float]] = {}
    for seeds in alike.values():
        events = sum(bool(record.metrics["nonfinite"].value) for record in seeds)
        low, high = binomial_interval_pct(events, len(seeds))
        values = {"nan_pct": 100 * events / len(seeds), "nan_low_pct": low, "nan_high_pct": high}
        columns |= {record.key: values for record in seeds}
    return columns
