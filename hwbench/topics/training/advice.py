"""For one task, the fastest configuration that matches fp32, and why each faster one does not."""

from collections import Counter
from dataclasses import dataclass

from hwbench.topics.training.evidence import Verdict, verdict_on
from hwbench.topics.training.incidence import binomial_interval_pct
from hwbench.topics.training.speeds import Speed, speed_of
from hwbench.topics.training.trials import Runs, TaskRuns, configuration_name

NO_EFFECT = "the switch has no effect: the loss curves equal strict mode's, bit for bit"


@dataclass(frozen=True)
class Candidate:
    runs: Runs
    verdict: Verdict
    speed: Speed | None


@dataclass(frozen=True)
class Advice:
    task: TaskRuns
    baseline: str
    # The fastest first, and those without a speed last.
    candidates: list[Candidate]

    @property
    def best(self) -> Candidate | None:
        return next((c for c in self.candidates if c.speed and c.verdict.kind == "matches"), None)

    @property
    def faster(self) -> list[Candidate]:
        """Those faster than the best one. Without a best one, all that are not emulations."""
        if self.best:
            return self.candidates[: self.candidates.index(self.best)]
        return [candidate for candidate in self.candidates if not candidate.runs.emulated]

    @property
    def ties(self) -> list[Candidate]:
        """The others that match, and whose range of speeds reaches the best one's."""
        best = self.best
        return [
            other
            for other in self.candidates
            if best and best.speed and other.speed and other is not best
            if other.verdict.kind == "matches" and other.speed.high >= best.speed.low
        ]

    @property
    def headline(self) -> str:
        best = self.best
        if best is None:
            return f"Not enough evidence: {self._lack}."
        if best.runs.name == self.baseline:
            return f"Stay with {best.runs.name}: nothing faster is shown to match it."
        unclear = ", so not clearly faster" if best.speed and best.speed.low <= 1 else ""
        return f"Use {best.runs.name}: {best.speed} the speed of {self.baseline}{unclear}."

    @property
    def evidence(self) -> str:
        assert self.best
        margins = (f"{r.mean('margin_pct'):.2g}% at lr {r.lr:g}" for r in self.best.runs.by_lr())
        return f"It matches within the margin, {' and '.join(margins)}: {self.best.verdict.reason}."

    @property
    def nan_bound(self) -> str:
        assert self.best
        seeds = min(len(runs.results) for runs in self.best.runs.by_lr())
        _, high = binomial_interval_pct(0, seeds)
        return (
            f"No NaN in {seeds} seeds at each rate, which still allows one in up to {high:.0f}% "
            f"of runs of {self.best.runs.first.number('steps_planned'):.0f} steps (95% interval)."
        )

    @property
    def _lack(self) -> str:
        if any(c.verdict.kind == "matches" for c in self.candidates):
            return "what matches fp32 has no undisturbed time beside fp32's"
        undecided = [c for c in self.candidates if c.verdict.kind == "undecided"]
        if not undecided:
            return "every configuration that ran is rejected"
        return f"for {undecided[0].runs.name}, {undecided[0].verdict.reason}"


def advise(task: TaskRuns) -> Advice:
    # Speed-ups over different baselines cannot be ranked together.
    bases = [result for result in task.results if result.is_base]
    counts = Counter(result.case.variant for result in bases)
    base = max(bases, key=lambda result: counts[result.case.variant], default=None)
    variant = base.case.variant if base else ""
    candidates = [
        Candidate(runs, _verdict(runs, task), speed_of(runs, baseline=variant))
        for runs in task.configurations
    ]
    candidates.sort(key=lambda candidate: -candidate.speed.median if candidate.speed else 0)
    return Advice(task, configuration_name(base) if base else "fp32", candidates)


def _verdict(runs: Runs, task: TaskRuns) -> Verdict:
    """A switch that does nothing would be recommended whenever noise favoured it."""
    verdict, gain = verdict_on(runs), speed_of(runs, "mode_speedup")
    if verdict.kind != "matches" or runs.emulated or (gain and gain.low > 1):
        return verdict
    strict = configuration_name(runs.first, without="mode")
    twins = (own for own in task.configurations if own.name == strict != runs.name)
    return Verdict("rejected", NO_EFFECT) if any(map(runs.retraces, twins)) else verdict
