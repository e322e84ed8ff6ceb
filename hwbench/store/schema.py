"""What a run file holds. Stored names are kept for good: add fields with defaults, only."""

from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Literal

from hwbench.store.privacy import public_name

FORMAT_VERSION = 1
SUFFIX = ".jsonl"

AxisValue = str | int | float | bool
Axes = dict[str, AxisValue]
Status = Literal["ok", "skipped", "unsupported", "wrong", "oom", "timeout", "crashed"]
Better = Literal["lower", "higher", "neither"]
Provenance = Literal["measured", "emulated", "vendor", "imported"]
CaseKey = tuple[str, frozenset[tuple[str, AxisValue]]]
# By benchmark and metric, the percentage that a result may get worse by.
Thresholds = dict[str, dict[str, float]]

# The first columns of an export. No axis may have one of these names.
LEADING_COLUMNS = ("run_id", "device", "benchmark", "status", "reason", "provenance")
FAILURES = ("wrong", "oom", "timeout", "crashed")
# The one reason for a skip that `--resume` takes up again.
OUT_OF_BUDGET = "the time budget ran out"
# The reason of a case that is `ok` but for its time, which `--resume` adds.
NOT_YET_TIMED = "it is checked, and not yet timed"
# The reason for the skip, in one run of a pair, of a case that only the other version has.
NOT_THERE = "this version has no such case"
REPLACED = "this version has other cases in its place"
# Words of the reasons for which a case is skipped before it is tried.
TOO_LARGE, TOO_SLOW = "GB of memory", "raise max_call_s"
Cause = Literal["out of budget", "not there", "replaced", "too large", "too slow"]
# A run file holds only a reason's words, so these are kept for good, and read here alone.
_CAUSES: dict[Cause, str] = {
    "out of budget": OUT_OF_BUDGET,
    "not there": NOT_THERE,
    "replaced": REPLACED,
    "too large": TOO_LARGE,
    "too slow": TOO_SLOW,
}
MOST_CPU_WAIT_PCT = 5
# Begins the names of the samples that were taken on half of a CPU's threads.
ON_HALF = "half_threads_"
# Details: that a control ran code that its case runs too, and the rounding step of a case's result.
SHARES_CODE, RESULT_ULP = "control_shares_code", "result_ulp"
# The details in which an imported result, or a published card, says who timed it and how.
_ORIGIN = ("source", "software", "method")


def is_disturbing(cpu_wait_pct: float | None) -> bool:
    return (cpu_wait_pct or 0) > MOST_CPU_WAIT_PCT


def origin_in(details: Mapping[str, object]) -> list[str]:
    return [str(details[name]) for name in _ORIGIN if details.get(name)]


@dataclass(frozen=True)
class Device:
    # What history follows: the same on every machine with this hardware.
    device_class: str
    # A hash that tells single cards or hosts apart.
    id: str
    # As torch names it: "cpu" or "cuda:0".
    spec: str
    memory_bytes: int
    cache_bytes: int | None
    threads: int
    details: dict[str, AxisValue | None] = field(default_factory=dict)

    @property
    def identity(self) -> tuple[str, str]:
        return self.device_class, self.id

    @property
    def is_published(self) -> bool:
        """Whether it stands for someone else's card, whose times were imported."""
        return "published_card" in self.details


@dataclass(frozen=True)
class Settings:
    timeout_s: float = 300.0
    sample_s: float = 5.0
    target_interval_pct: float = 1.0
    min_samples: int = 7
    max_samples: int = 200
    max_call_s: float = 10.0
    power_s: float = 1.0
    passes: int = 1


@dataclass(frozen=True)
class PlannedCase:
    benchmark: str
    method_version: int
    axes: Axes
    # The axes in which the cases of a group differ.
    compared: tuple[str, ...] = ("impl",)

    @property
    def key(self) -> CaseKey:
        return self.benchmark, frozenset(self.axes.items())

    @property
    def group(self) -> str:
        """Names the cases that are sampled together."""
        shared = (f"{a}={value}" for a, value in self.axes.items() if a not in self.compared)
        return " ".join([self.benchmark, *shared])

    @property
    def variant(self) -> str:
        """Names this case within its group."""
        return " ".join(str(self.axes[axis]) for axis in self.compared if axis in self.axes)


@dataclass(frozen=True)
class MetricSpec:
    """What a metric is, and how it is shown and judged. Pass it in `benchmark(metrics=...)`.

    Args:
        unit: such as "ms", "MB" or "" for none.
        better: "lower", "higher" or "neither".
        heading: of its column; by default the metric's name. Exports always use the name.
        meaning: a sentence that the page shows for the column.
        format: a Python format such as ".2f", "+.1e" or ".0%"; by default ".4g". Or one of
            "significant" (three digits), "percent", "times", "bytes", "millions" and "billions".
        judged: whether `compare` and `track` judge it. By default they do if it has a better
            direction.
    """

    unit: str
    better: Better
    _: KW_ONLY
    heading: str = ""
    meaning: str = ""
    format: str = ""
    judged: bool | None = None


@dataclass(frozen=True)
class ChartSpec:
    """A chart for `plot` and the page. Pass it in `benchmark(charts=...)`.

    Args:
        x: one of its axes, or a metric. Along an axis, each choice of the other axes is a series.
        y: a metric: one of its own, or one of hwbench's such as "median_ms" or "gb_per_s".
        title: by default, the names of the benchmark and of both.
    """

    x: str
    y: str
    title: str = ""


@dataclass(frozen=True)
class Declaration:
    """What a reader of a run needs to know about one benchmark."""

    metrics: dict[str, MetricSpec] = field(default_factory=dict)
    _: KW_ONLY
    # The details that say what a case was measured on. Results that differ in one are not compared.
    inputs: tuple[str, ...] = ()
    # The host has a part in its times, so two cards are only compared on like hosts.
    depends_on_host: bool = False
    # Its cases mean something else on a CPU than on a GPU, so the two are not compared.
    differs_on_a_cpu: bool = False
    # A newer run replaces single cases of a group, and not the whole group.
    replaced_by_case: bool = False
    # The details that say that a case is too slow to be a fair baseline. A case with a speed-up
    # over such a baseline gets the detail `baseline_NAME`.
    baseline_flags: tuple[str, ...] = ()
    charts: tuple[ChartSpec, ...] = ()


@dataclass(frozen=True)
class Plan:
    suite: str
    settings: Settings
    cases: list[PlannedCase]
    # Per benchmark. An axis at its default is the same series as that axis left out.
    axis_defaults: dict[str, Axes] = field(default_factory=dict)
    # The tensor shapes of the user's own models, by the names that the cases give them.
    models: dict[str, list[list[int]]] = field(default_factory=dict)
    thresholds: Thresholds = field(default_factory=dict)
    # Test ids that imports used to shorten, with the short names by which their series go on.
    former_names: dict[str, str] = field(default_factory=dict)
    # By benchmark. Older runs have none, and two plans that differ only here measure the same.
    declarations: dict[str, Declaration] = field(default_factory=dict, compare=False)
    # What planning found out about the user's workloads, for the estimates of time and memory.
    workloads: dict[str, dict[str, float]] = field(default_factory=dict, compare=False)

    def series_of(self, benchmark: str, axes: Axes) -> CaseKey:
        """Make a key that is equal for one case in every run, even after an axis is added."""
        former, given = self.former_names.get, self.non_default_axes(benchmark, axes).items()
        # Older runs hold some paths and URLs whole.
        named = [(a, public_name(former(v, v)) if isinstance(v, str) else v) for a, v in given]
        return public_name(former(benchmark, benchmark)), frozenset(named)

    def non_default_axes(self, benchmark: str, axes: Axes) -> Axes:
        defaults = self.axis_defaults.get(benchmark, {})
        return {axis: value for axis, value in axes.items() if value != defaults.get(axis)}

    def label(self, case: PlannedCase, without: Collection[str] = ()) -> str:
        """Name a case's group briefly, as in "adamw gpt2 bf16 cache=warm"."""
        optional = self.axis_defaults.get(case.benchmark, {})
        return " ".join(
            value if isinstance(value, str) and axis not in optional else f"{axis}={value}"
            for axis, value in self.non_default_axes(case.benchmark, case.axes).items()
            if axis not in (*case.compared, *without)
        )


@dataclass(frozen=True)
class Commit:
    id: str
    dirty: bool
    # When it was committed, in Unix seconds, and how many commits lead up to it. Where a run knows
    # them, they put a history in order.
    time: int | None = field(default=None, compare=False)
    depth: int | None = field(default=None, compare=False)

    def name(self, digits: int | None = 10) -> str:
        return f"{self.id[:digits]} (modified)" if self.dirty else self.id[:digits]


@dataclass(frozen=True)
class Source:
    """One package, as a run imported it."""

    digest: str
    # Of the repository that those very files came from, if that is known.
    commit: Commit | None
    # The digest of the working tree's copy, where Python imported another one in its place.
    passed_over: str | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Header:
    kind: str = "header"
    format_version: int = FORMAT_VERSION
    run_id: str
    started: str
    command: list[str]
    commit: Commit | None
    packages: dict[str, str]
    device: Device
    plan: Plan
    # By package, ours and the user's. Imported results and older runs have none.
    code: dict[str, Source] = field(default_factory=dict)
    # The same for two runs whose samples were taken in turn, so that their rounds match one by one.
    pair: str | None = None

    @property
    def is_imported(self) -> bool:
        return self.command[1:2] == ["import"]

    @property
    def names_a_fleet(self) -> bool:
        """Whether its command asked for every device of a machine or of a cluster."""
        return any(flag == "--ray" or (flag, x) == ("--device", "all") for flag, x in self.flags)

    @property
    def flags(self) -> list[tuple[str, str]]:
        """Each flag that follows `hwbench run SUITE` in its command, with its value or else ""."""
        return [
            (word, "" if value.startswith("--") else value)
            for word, value in pairwise([*self.command[3:], ""])
            if word.startswith("--")
        ]


@dataclass(frozen=True, slots=True)
class Metric:
    value: float | None
    unit: str
    better: Better
    provenance: Provenance = "measured"


@dataclass(frozen=True, kw_only=True)
class Record:
    # "case", or "noise" for the run's comparison of one case with itself.
    kind: str = "case"
    benchmark: str
    method_version: int
    axes: Axes
    group: str
    peer: bool = False
    # For one of hwbench's own benchmarks, its usual name, which a user's may have too.
    built_in: str | None = None
    status: Status
    reason: str | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    details: dict[str, AxisValue] = field(default_factory=dict)
    samples: dict[str, list[float]] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)

    @property
    def key(self) -> CaseKey:
        return self.benchmark, frozenset(self.axes.items())

    @property
    def cause(self) -> Cause | None:
        """Say why hwbench itself left the case out, if it did."""
        reason = self.reason or ""
        return next((cause for cause, words in _CAUSES.items() if words in reason), None)

    @property
    def is_final(self) -> bool:
        return self.reason not in (OUT_OF_BUDGET, NOT_YET_TIMED)

    @property
    def provenance(self) -> str:
        sources = {metric.provenance for metric in self.metrics.values()} - {"measured"}
        return "+".join(sorted(sources)) or "measured"

    @property
    def excess_wait_pct(self) -> float:
        """Above 0 if other work kept its threads from the cores for too long."""
        return self.amount("cpu_wait_pct") - MOST_CPU_WAIT_PCT

    @property
    def disturbed(self) -> bool:
        """Whether other work took the cores or the card while it was sampled."""
        return self.excess_wait_pct > 0 or self.amount("other_processes") > 0

    def amount(self, name: str) -> float:
        """Read a metric's value. One that was not measured counts as 0."""
        return (self.metrics[name].value or 0.0) if name in self.metrics else 0.0


@dataclass
class Run:
    header: Header
    # A later record of a case replaces an earlier one.
    records: dict[CaseKey, Record] = field(default_factory=dict)
    noise: Record | None = None
    # Where it was read from. It is never stored.
    path: Path | None = field(default=None, compare=False, repr=False)

    def add(self, record: Record) -> None:
        if record.kind == "noise":
            self.noise = record
        else:
            self.records[record.key] = record

    @property
    def file(self) -> Path:
        """Its path; or its usual name, if it was not read from a file."""
        return self.path or Path(self.header.run_id + SUFFIX)

    @property
    def when(self) -> tuple[str, str]:
        """A key that puts runs in order, oldest first."""
        return self.header.started, self.header.run_id

    @property
    def pending(self) -> list[PlannedCase]:
        """The cases that were never reached, or never finished."""
        done = {key for key, record in self.records.items() if record.is_final}
        return [case for case in self.header.plan.cases if case.key not in done]

    @property
    def failed(self) -> bool:
        return any(r.status in FAILURES and not r.peer for r in self.records.values())

    def in_plan_order(self) -> list[Record]:
        position = {case.key: index for index, case in enumerate(self.header.plan.cases)}
        return sorted(self.records.values(), key=lambda r: position.get(r.key, len(position)))
