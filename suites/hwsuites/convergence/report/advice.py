"""The fastest way to train that matches fp32, and what speaks against each of the others."""

import statistics
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.result import LEVEL, NOTABLE_GAIN, DeviceResults, Result, Speed
from hwbench.store.schema import FAILURES
from hwsuites.convergence.recipes import USUAL_EPS
from hwsuites.convergence.report import words
from hwsuites.convergence.report.trials import (
    LEAST_SEEDS,
    Runs,
    TaskRuns,
    configuration_name,
    tasks_of,
)

# From the simplest. A kernel or mode that is not listed comes last. torch's default is reduced.
_STOCK = ("torch-fused", "torch-foreach", "torch-forloop")
_KERNELS_FIRST, _MODES_FIRST = (*_STOCK, "hwoptim"), ("reduced", "strict")
# As shares of the best one's memory and speed.
_NOTABLY_LEANER, _SLOWEST_WORTH_ITS_MEMORY = 0.9, 0.5
# Such ratios come from half the threads or fewer. That lengthens the products, and hardly the
# memory's traffic, in which the recipes of one precision differ: so their gap is halved.
_NOTABLE_WHEN_DISTURBED = (1 + NOTABLE_GAIN) / 2
# Two equals give the same winner in this many rounds 3% of the time.
_FEWEST_ROUNDS = 6
_OF_A_JOB = ("workload", "optimizer", "data_digest")
_DID_NOT_FIT = ("skipped", "unsupported", "oom")


@dataclass(frozen=True, eq=False)
class Candidate(Runs):
    """A configuration's runs on the task that decides its verdict, with its times."""

    on_each_task: list[Runs]
    # Where its speed and memory come from. It is empty if nothing has timed it.
    timed: Runs
    speed: Speed | None
    # What its disturbed times say, where it has no others.
    probable_speed: Speed | None
    # It has no speed because its step failed or was disturbed, and so another run may give one.
    lost_its_time: bool
    # It matches, or each run so far does and the others that its verdict needs are still to come.
    is_sound: bool

    @property
    def impl(self) -> str:
        return str(self.first.values.get("impl"))

    @property
    def is_stock(self) -> bool:
        return self.impl in _STOCK

    @property
    def memory(self) -> float:
        return self.timed.median("peak_memory_bytes")

    @property
    def evidence(self) -> list[Result]:
        return list({result.id: result for result in self.timed.results + self.results}.values())


@dataclass(frozen=True)
class Advice:
    tasks: list[TaskRuns]
    # The fastest first, and those without a speed last.
    candidates: list[Candidate]
    # A user's optimizers that follow another rule. Matching fp32's loss is no test of those.
    rivals: list[Candidate]
    # One of the results that gave the speeds.
    timed_on: Result | None
    # The newest run has not finished with this workload, which is the user's own model.
    is_provisional: bool

    @property
    def first(self) -> Result:
        return self.tasks[0].first

    @property
    def subject(self) -> str:
        rule, workload = words.rule_name(self.first), words.workload_name(self.first)
        return f"{rule} on {workload}" if words.is_users_workload(self.first) else rule

    @cached_property
    def baseline(self) -> Candidate | None:
        """The fp32 configuration that the speeds are ratios to, if it was trained."""
        wide = (c for c in self.candidates if c.is_plain_fp32)
        return min(wide, key=lambda c: (c.speed is not LEVEL, _complexity(c)), default=None)

    @property
    def gainers(self) -> list[Candidate]:
        """Those that match fp32 and are clearly faster."""
        return [c for c in self.candidates if c.is_sound and c.speed and c.speed.beats(LEVEL)]

    @property
    def probable(self) -> Candidate | None:
        """The simplest of those that lead by their disturbed times, if none is clearly faster."""
        gains = {
            c: speed.median
            for c in self.candidates
            if c.is_sound and (speed := c.probable_speed) and c.timed.is_probably_faster(speed)
        }
        if self.gainers or not gains:
            return None
        least = max(gains.values()) / _NOTABLE_WHEN_DISTURBED
        return min((c for c, gain in gains.items() if gain > least), key=_complexity)

    @property
    def has_not_learnt(self) -> bool:
        """Whether even fp32 stays finite and learns nothing, so that no loss tells of a recipe."""
        return bool(self.baseline and not (self.baseline.died or self.baseline.telling_rates))

    @property
    def with_bad_seeds(self) -> list[Candidate]:
        """Those that are not rejected, though some run ended far from fp32's. The worst first."""
        doubtful = [c for c in self.candidates if c.bad_seeds and not (c.is_rejected or c.emulated)]
        return sorted(doubtful, key=lambda c: -abs(c.worst_seed))

    @property
    def doubtful(self) -> list[Candidate]:
        """Those whose seeds all match, and yet do not show that other or longer runs would."""
        open_ones = (
            c for c in self.candidates if c.verdict.kind == "undecided" and c.telling_rates
        )
        whole = (c for c in open_ones if len(c.having("matches")) >= LEAST_SEEDS)
        return [c for c in whole if not (c.bad_seeds or c.emulated)]

    @cached_property
    def best(self) -> Candidate | None:
        """The simplest of those that tie for the lead. None if even fp32 fails or never ran."""
        if self.has_not_learnt:
            return None
        if gainers := self.gainers:
            return min((c for c in gainers if not _beats(gainers[0], c)), key=_complexity)
        sound = self.baseline and not self.baseline.is_rejected
        return self.probable or (self.baseline if sound else None)

    @property
    def ties(self) -> list[Candidate]:
        """The others that match, and that are not clearly slower than the best one."""
        others = (c for c in self.candidates if c is not self.best and c.matches and c.speed)
        return [other for other in others if self.best and not _beats(self.best, other)]

    @property
    def leaner(self) -> Candidate | None:
        """One that matches in notably less memory; one that is as fast, if there is a choice."""
        if not ((best := self.best) and best.speed):
            return None
        ties, slowest = self.ties, _SLOWEST_WORTH_ITS_MEMORY * best.speed.median
        usable = (c for c in self.candidates if c.matches and c.speed and c.speed.median > slowest)
        lean = [c for c in usable if c.memory < _NOTABLY_LEANER * best.memory]
        return min(lean, key=lambda c: (c not in ties, c.memory), default=None)

    @property
    def unproven(self) -> Candidate | None:
        """The first that clearly beats the best one, and is shown neither to match nor to fail."""
        pace = (self.best and self.best.speed) or LEVEL
        undecided = (
            c for c in self.candidates if c.verdict.kind == "undecided" and c.telling_rates
        )
        return next((c for c in undecided if c.speed and c.speed.beats(pace)), None)

    @property
    def untimed(self) -> list[Candidate]:
        """Those that match fp32, and might have won if their timing had not gone wrong."""
        return [c for c in self.candidates if c.matches and c.lost_its_time]


def _beats(one: Candidate, other: Candidate) -> bool:
    if not (one.speed and other.speed):
        return False
    return one.speed.beats(other.speed) or _wins_every_round(one.timed, other.timed)


def _wins_every_round(one: Runs, other: Runs) -> bool:
    """Compare the two directly: a noisy baseline widens both intervals, and makes no tie."""
    if not len(one.results) == len(other.results) == 1:
        return False
    fast, slow = (runs.first.record.samples.get("time_ms", []) for runs in (one, other))
    groups = {(runs.first.values["run_id"], runs.first.group) for runs in (one, other)}
    if len(groups) > 1 or len(fast) != len(slow) or len(fast) < _FEWEST_ROUNDS:
        return False
    gains = [theirs / ours for ours, theirs in zip(fast, slow, strict=True) if ours > 0]
    return len(gains) == len(fast) and min(gains) > 1 and statistics.median(gains) >= NOTABLE_GAIN


def _complexity(candidate: Candidate) -> tuple[object, ...]:
    def place(value: object, order: tuple[str, ...]) -> int:
        return order.index(str(value)) if value in order else len(order)

    values, recipe = candidate.first.values, words.recipe_row(candidate.first)
    way = recipe is None, recipe.complexity if recipe else ()
    rest = place(values["impl"], _KERNELS_FIRST), place(values["mode"], _MODES_FIRST)
    # Of two that are as simple, bf16 sorts before fp16, whose range is the narrower.
    return not candidate.is_stock, values["eps"] != USUAL_EPS, way, *rest, str(values["recipe"])


# The answer, the charts and the page each ask for it.
@lru_cache(maxsize=64)
def advise(device: DeviceResults) -> list[Advice]:
    """Advise on each of the user's workloads, and then on each optimizer, AdamW first.

    The built-in workloads all stand for a model that we have not seen, so their evidence is pooled.
    """

    def subject(task: TaskRuns) -> tuple[bool, bool, str, str]:
        rule, is_users = str(task.first.values["optimizer"]), words.is_users_workload(task.first)
        return not is_users, rule != "adamw", rule, task.name if is_users else ""

    by_subject = grouped(tasks_of(device), subject)
    return [_advice(by_subject[key], device) for key in sorted(by_subject)]


def _advice(tasks: list[TaskRuns], device: DeviceResults) -> Advice:
    first, pending = tasks[0].first, {case.axes.get("workload") for case in device.runs[-1].pending}
    is_provisional = words.is_users_model(first) and first.values["workload"] in pending
    # Where fp32 itself fails, as in a study of NaNs, another recipe's failure says nothing.
    tasks = [task for task in tasks if not _fails_in_fp32(task)] or tasks
    base, results = _timings(tasks, device)
    timings = grouped(results, configuration_name)
    beside_base = (result for result in device.results if base and result.group == base.group)
    failed = {configuration_name(r) for r in beside_base if r.record.status in FAILURES}

    def candidate(on_each_task: list[Runs]) -> Candidate:
        # A failure on any task counts, and so do seeds that stray. A lack of seeds on one does not.
        runs = max(on_each_task, key=lambda r: (r.is_rejected, r.strays, r.matches, len(r.results)))
        timed = Runs(timings.get(runs.name, []))
        ratios = Runs(
            [r for r in timed.results if base and r.values.get("baseline") == base.case.variant]
        )
        speed = LEVEL if base and runs.name == configuration_name(base) else ratios.speedup()
        probable = None if speed else ratios.speedup(disturbed=True)
        is_lost = speed is None and (runs.name in failed or timed.disturbed)
        is_promising = is_provisional and runs.having("matches") == runs.results
        is_sound = runs.matches or is_promising
        return Candidate(runs.results, on_each_task, timed, speed, probable, is_lost, is_sound)

    trained = grouped((runs for task in tasks for runs in task.configurations), lambda r: r.name)
    every = list(map(candidate, trained.values()))
    every.sort(key=lambda c: -c.speed.median if c.speed else 0)
    others = {c.impl for c in every if any(map(_follows_another_rule, c.on_each_task))}
    sides = grouped(every, lambda c: c.impl in others)
    return Advice(tasks, sides.get(False, []), sides.get(True, []), base, is_provisional)


def _follows_another_rule(runs: Runs) -> bool:
    beats_fp32 = any(rate.having("better") == rate.results for rate in runs.by_lr)
    return beats_fp32 or common.has_unknown_rule(runs.first.values.get("impl"))


def _fails_in_fp32(task: TaskRuns) -> bool:
    return {runs.is_rejected for runs in task.configurations if runs.is_plain_fp32} == {True}


def _timings(tasks: list[TaskRuns], device: DeviceResults) -> tuple[Result | None, list[Result]]:
    """Choose the baseline and the steps beside it: of the user's model, or else of the widest."""
    first = tasks[0].first
    steps = [
        result
        for result in device.results
        if result.built_in == "training_step"
        and result.record.status not in _DID_NOT_FIT
        and result.values.get("optimizer") == first.values.get("optimizer")
        and not words.is_users_model(first)
    ]
    steps += [
        result
        for result in device.passed("screening")
        if all(result.values.get(name) == first.values.get(name) for name in _OF_A_JOB)
    ]
    # A network in which only some recipes fit would leave the others without a speed.
    fullest_first = sorted(grouped(steps, lambda r: r.group).values(), key=_fit, reverse=True)
    networks = [[r for r in group if r.record.status == "ok"] for group in fullest_first]
    largest_first = sorted(tasks, key=_likeness_to_a_real_model, reverse=True)
    choices = []
    for results in (*networks, *(task.results for task in largest_first)):
        # Speed-ups over different baselines cannot be ranked together.
        bases = [result for result in results if result.is_base]
        bases = [result for result in bases if not result.disturbed] or bases
        counts = Counter(result.case.variant for result in bases if not result.superseded)
        if bases:
            choices.append((max(bases, key=lambda r: counts[r.case.variant]), results))
    # A toy can hide a gain altogether, where other work only blurs it.
    choices.sort(key=lambda choice: (words.is_a_toy(choice[0]), choice[0].disturbed))
    return choices[0] if choices else (None, [])


def _fit(steps: list[Result]) -> tuple[int, bool, float]:
    """Without a peer, our own kernels would be advised for want of a rival."""
    has_a_peer = any(step.record.peer for step in steps)
    return len(steps), has_a_peer, max(Runs(steps).numbers("weights"), default=0)


def _likeness_to_a_real_model(task: TaskRuns) -> tuple[bool, bool, int]:
    is_transformer = task.first.values.get("workload") == "transformer"
    return not words.is_a_toy(task.first), is_transformer, len(task.configurations)
