"""Training runs as a table: a row for each configuration and rate, over its seeds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hwbench.analysis import cells
from hwbench.analysis.columns import CASE, Heading
from hwbench.analysis.latest import DeviceResults, Result
from hwbench.analysis.training.evidence import autopsy
from hwbench.analysis.training.trials import OUTCOMES, Runs, TaskRuns, tasks_of
from hwbench.grouping import grouped
from hwbench.store.incidence import binomial_interval_pct

_PHASES = ("forward", "backward", "optimizer")


@dataclass(frozen=True)
class _Column(Heading):
    cell: Callable[[Runs], str]


def _median(name: str, write: Callable[[float], str]) -> Callable[[Runs], str]:
    def cell(runs: Runs) -> str:
        value = runs.median(name)
        return "" if math.isnan(value) else "never" if math.isinf(value) else write(value)

    return cell


def _mean(name: str, write: Callable[[float], str]) -> Callable[[Runs], str]:
    return lambda runs: write(runs.mean(name)) if runs.numbers(name) else ""


def _outcomes(runs: Runs) -> str:
    counts = {name: count for name in OUTCOMES if (count := len(runs.having(name)))}
    return ", ".join(counts if len(counts) == 1 else (f"{n} {name}" for name, n in counts.items()))


def _nan_interval(runs: Runs) -> str:
    ends = binomial_interval_pct(len(runs.having("non-finite")), len(runs.results))
    return "{:.0f}–{:.0f}%".format(*ends)


def _throughput(runs: Runs) -> str:
    if runs.emulated:
        return "emulated"
    return "(!) " * runs.disturbed + _median("samples_per_s", cells.significant)(runs)


def _speedup(runs: Runs) -> str:
    if all(result.is_base for result in runs.results):
        return "base"
    return _median("speedup", cells.times)(runs)


def _split(runs: Runs) -> str:
    shares = [runs.median(f"{phase}_pct") for phase in _PHASES]
    return "" if math.isnan(shares[0]) else "/".join(f"{share:.0f}" for share in shares)


_COLUMNS = (
    _Column(
        "configuration",
        "The recipe and the optimizer's implementation, with the mode and eps if they are unusual.",
        lambda runs: runs.name,
        numeric=False,
    ),
    _Column(
        "outcome", "Of each seed's run, against its paired fp32 run.", _outcomes, numeric=False
    ),
    _Column(
        "NaN",
        "Runs in which the loss, a weight or the optimizer's state stopped being finite.",
        lambda runs: f"{len(runs.having('non-finite'))}/{len(runs.results)}",
        better="lower",
    ),
    _Column("NaN rate", "The exact 95% binomial interval.", _nan_interval, rank=3),
    _Column(
        "loss",
        "The final held-out loss: the mean of the runs that have one.",
        _mean("final_loss", lambda loss: f"{loss:.4g}"),
        rank=1,
        better="lower",
    ),
    _Column(
        "vs fp32",
        "How far the loss is above its paired fp32 run's.",
        _mean("loss_excess_pct", lambda excess: f"{excess:+,.{2 * (abs(excess) < 100)}f}%"),
        rank=2,
    ),
    _Column("samples/s", "Examples trained on per second.", _throughput, better="higher"),
    _Column(
        "step speed",
        "A whole step's speed, as a ratio to the base.",
        _speedup,
        rank=2,
        better="higher",
    ),
    _Column(
        "steps to target",
        "Until the held-out loss has made 90% of fp32's fall.",
        _median("steps_to_target", "{:.0f}".format),
        rank=5,
        better="lower",
    ),
    _Column(
        "s to target",
        "Those steps times the time of a step.",
        _median("seconds_to_target", cells.significant),
        rank=4,
        better="lower",
    ),
    _Column("fwd/bwd/opt", "Each phase's percentage of a step.", _split, rank=6),
    _Column(
        "memory",
        "Weights and optimizer state, plus the peak that a step allocates.",
        _median("peak_memory_bytes", cells.size),
        rank=7,
        better="lower",
    ),
    _Column(
        "lost",
        "Updates that left their weight as it was. Stochastic rounding loses none on average.",
        _median("lost_updates_pct", cells.percent),
        rank=5,
        better="lower",
    ),
    _Column(
        "skipped",
        "Steps that the loss scaler skipped.",
        _median("skipped_steps", "{:g}".format),
        rank=8,
    ),
)
HEADINGS: list[Heading] = [CASE, *_COLUMNS]


def by_rate(task: TaskRuns) -> Iterator[tuple[str, list[Runs]]]:
    parts = (part for runs in task.configurations for part in runs.by_lr())
    for lr, own in grouped(parts, lambda part: part.lr).items():
        yield f"{task.name} lr={lr:g}", own


def training_rows(device: DeviceResults) -> Iterator[tuple[list[str], bool, list[Result]]]:
    """The cells under `HEADINGS`, whether the row starts a group, and its runs."""
    for task in tasks_of(device):
        for name, own in by_rate(task):
            for runs in own:
                first = runs is own[0]
                yield (
                    [name * first, *(column.cell(runs) for column in _COLUMNS)],
                    first,
                    runs.results,
                )


def training_notes(device: DeviceResults) -> Iterator[str]:
    """Each way in which runs died, and what the reader must know of the rest."""
    remedies = {}
    for task in tasks_of(device):
        for name, own in by_rate(task):
            for runs in own:
                died = grouped(runs.having("non-finite"), lambda r: r.values.get("nan_cause"))
                for cause, (first, *others) in died.items():
                    alike = f", and {len(others)} more" if others else ""
                    seed = first.values.get("seed")
                    yield f"{name} {runs.name}, seed {seed}{alike}: {autopsy(first)}"
                    remedies[first.values.get("nan_origin", cause)] = first.values.get("nan_remedy")
    yield from (f"Remedy for {cause}: {remedy}" for cause, remedy in remedies.items())
    if any(r.values.get("products") == "widened" for r in device.passed("convergence")):
        yield (
            "On a CPU a run forms its 16-bit products in fp32 and rounds them once, as strict mode "
            "does. Its speed is from steps in the CPU's own 16-bit arithmetic."
        )
    yield from dict.fromkeys(
        filter(None, (autocast_caveat(r, device) for r in device.passed("convergence")))
    )


def autocast_caveat(result: Result, device: DeviceResults) -> str | None:
    if not (device.is_cpu and "autocast" in str(result.values.get("recipe"))):
        return None
    if "autocast" not in result.values:
        return (
            "An autocast run here was trained by the CPU's own rules, which keep softmax, log, "
            "sums and norms in 16 bits. Run it again for a verdict by CUDA's."
        )
    return (
        "On a CPU an autocast run is trained by CUDA's rules, emulated: softmax, log, sums and "
        "norms in fp32. The CPU's own autocast keeps those in 16 bits, and gave the speed."
    )
