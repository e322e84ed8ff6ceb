"""What a benchmark is: a function from a `Case` to a `Timed`, registered with its axes."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from typing import Any, TypeVar

from hwbench.results.common import RATIOS
from hwbench.results.report import RESERVED, built_in_declaration
from hwbench.results.specs import ENGINE_METRICS, check_chart, to_spec, unjudged, with_interval
from hwbench.store.privacy import public_name
from hwbench.store.schema import (
    LEADING_COLUMNS,
    Axes,
    AxisValue,
    Better,
    ChartSpec,
    Declaration,
    Metric,
    MetricSpec,
    Provenance,
    Record,
)

T = TypeVar("T")

CACHE_STATES = ("cold", "warm")
GRAPH_AXIS, GRAPH_OFF, GRAPH_ON = "cuda_graph", "off", "on"
LISTENERS: list[Callable[[str], None]] = []


def in_a_graph(axes: Mapping[str, AxisValue]) -> bool:
    return axes.get(GRAPH_AXIS) == GRAPH_ON


@dataclass(frozen=True)
class RunInputs:
    """What a run gives its cases beside their axes."""

    # The `models` and the `workloads` of its plan.
    models: Mapping[str, list[list[int]]] = field(default_factory=dict)
    workloads: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # Its records so far of the benchmarks that the case's `builds_on`.
    stored: Sequence[Record] = ()


@dataclass(frozen=True)
class Case:
    """One point on a benchmark's axes. `case["dtype"]` reads an axis."""

    axes: Mapping[str, AxisValue]
    device: str
    seed: int = 0
    _shared: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)
    _inputs: RunInputs = field(default=RunInputs(), repr=False, compare=False)

    def __getitem__(self, axis: str) -> Any:
        return self.axes[axis]

    @property
    def inputs(self) -> RunInputs:
        """For the built-in benchmarks."""
        return self._inputs

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """Build something once for all the cases that differ only in `impl`.

        They are alive together, so large buffers must be shared. After a case fails, the others
        start again with new ones.
        """
        if key not in self._shared:
            self._shared[key] = build()
        value: T = self._shared[key]
        return value


@dataclass(frozen=True, kw_only=True)
class Timed:
    """The thing to time, how to check it, and the work that one call does.

    Args:
        run: one call of the code under test.
        check: runs that code and raises AssertionError if its result is wrong. It returns
            None, or a dict with values of the metrics that the benchmark declared.
        before: called, untimed, ahead of every `run`.
        bytes_moved: the fewest bytes that one call must read and write; gives `gb_per_s`.
        flops: floating-point operations in one call; gives `tflop_per_s`.
        counts: other things that one call handles; "params" gives `params` and `params_per_s`.
        details: facts to store with the result. They are read after the check.
    """

    run: Callable[[], object]
    check: Callable[[], Mapping[str, float] | None]
    before: Callable[[], object] = lambda: None
    bytes_moved: int = 0
    flops: int = 0
    counts: Mapping[str, int] = field(default_factory=dict)
    details: Mapping[str, AxisValue] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RefinedTimed(Timed):
    """What the built-in benchmarks can say beyond the public `Timed`."""

    curves: Mapping[str, list[float]] = field(default_factory=dict)
    # Checks a CUDA graph of `run`. It is given the replay, which returns what `run` did.
    check_replay: Callable[[Callable[[], Any]], object] = lambda replay: None
    # False if `before` only makes a sample realistic, and `run` can be repeated without it.
    needs_before: bool = True


@dataclass(frozen=True, kw_only=True)
class Untimed:
    """A case whose check gives all its metrics: an emulation, or one that keeps time itself."""

    check: Callable[[], Mapping[str, float]]
    details: Mapping[str, AxisValue] = field(default_factory=dict)
    curves: Mapping[str, list[float]] = field(default_factory=dict)
    provenance: Provenance = "measured"
    # Telemetry covers this many seconds at the end of the check.
    steady_s: float = math.inf


@dataclass(frozen=True)
class Control:
    """Work that feels the machine as a group's cases do, and that shares no code with them."""

    # Only ratios to controls of the same name are compared.
    name: str
    run: Callable[[], object]


SetUp = TypeVar("SetUp", bound=Callable[[Case], Timed | Untimed])


@dataclass(frozen=True, kw_only=True)
class Refinements:
    """What the built-in benchmarks can declare beyond the public `benchmark`, through `Refined`."""

    # The axes whose values are sampled together, as one group.
    compared: tuple[str, ...] = ("impl",)
    # For an axis that has no default and can grow, the values that a suite file gets by leaving it
    # out. They never change, so a stored file keeps its cases.
    if_omitted: Mapping[str, Sequence[AxisValue]] = field(default_factory=dict)
    # A case lacks each of these axes where it has this value, and so is what it was without it.
    unstated: Mapping[str, AxisValue] = field(default_factory=dict)
    # Whether a combination of axis values means anything. The others are no cases.
    valid: Callable[[Axes], bool] = lambda axes: True
    # For an axis that takes more than its listed values, what reads one from a suite file. It
    # returns None for text that is not meant as such a value.
    parsers: Mapping[str, Callable[[str], AxisValue | None]] = field(default_factory=dict)
    # Replaces an axis value that depends on the others, such as a usual rate.
    resolved: Callable[[Axes], Axes] = lambda axes: axes

    # For each paired ratio, such as "speedup", the axis values that turn a case into its baseline.
    ratios: Mapping[str, Axes] = field(default_factory=dict)
    # Further metrics of a timed case, from those of its check and its timing.
    derived: Callable[[Mapping[str, Metric]], dict[str, Metric]] = lambda metrics: {}
    # Benchmarks whose best probe is sampled beside this one's. Where one compares an axis other
    # than `impl`, a case picks its probe with a detail of that name.
    ceilings: Sequence[str] = ()
    # Whether a ceiling is worth sampling beside a case.
    is_limited_by: Callable[[str, Axes], bool] = lambda ceiling, axes: True
    # Binds a control to the buffers that a group shares. In a run of several passes it is sampled
    # beside the group, in place of the ceiling.
    control: Callable[[Case], Control] | None = None

    # The part of `memory` that is a case's own, and that it holds while the rest of its group runs.
    kept_memory: Callable[[Case], int] = lambda case: 0
    # Predicts one call, in the worker. A case over `max_call_s` is skipped.
    call_seconds: Callable[[Case], float] = lambda case: 0.0
    # For some cases, a limit in place of `max_call_s`.
    call_limit: Callable[[Case], float | None] = lambda case: None
    # For `--dry-run`, a quick call that raises as the set-up would for a case that cannot run here.
    trial: Callable[[Case], object] = lambda case: None
    # The time that a case takes whatever the settings. Such a case is left out of later passes.
    least_seconds: Callable[[Case], float] = lambda case: 0.0
    # For `--dry-run`, predicts the whole case from a trial in the worker.
    run_seconds: Callable[[Case], float] = lambda case: 0.0

    # Benchmarks whose records so far its set-up gets in `case.inputs`. If it names itself, each
    # case is stored as soon as it is checked.
    builds_on: Sequence[str] = ()
    # Whether a case is never timed, needs little memory and no other group's records, and uses a
    # second core poorly. On a CPU, such groups run side by side, with a thread each.
    overlaps: Callable[[Axes], bool] = lambda axes: False
    # It runs to its end whatever `--budget` says, and its table is printed at once.
    outlasts_budget: bool = False
    # Its check is slow, repeats exactly, and is not needed by `run`. When two versions are measured
    # in turn, only the first pass calls it.
    checked_once: bool = False
    # Time the call on the host even on a GPU, because the host has a part in it. A cold case then
    # has both caches flushed.
    host_clock: bool = False
    # Its main figure depends on the host, so the workers of other GPUs wait while it runs. They do
    # so for `host_clock` too.
    host_bound: bool = False
    # Its calls run on any number of torch's threads, so that beside other work its ratios can come
    # from the cores that are free. With `host_clock`, so can its set-up.
    any_threads: bool = False


@dataclass(frozen=True, kw_only=True)
class Benchmark(Refinements):
    name: str
    summary: str
    set_up: Callable[[Case], Timed | Untimed]
    axes: Mapping[str, Sequence[AxisValue]]
    defaults: Mapping[str, AxisValue]
    specs: Mapping[str, MetricSpec]
    peers: Sequence[str]
    memory: Callable[[Case], int]
    method_version: int
    charts: tuple[ChartSpec, ...] = ()
    # False where there is no such axis, or where the benchmark has its own of that name.
    has_graph_axis: bool = False
    # A user's control is also timed in a run of one pass. Ours give way to their ceilings there.
    always_controlled: bool = False

    def stated(self, axes: Axes) -> Axes:
        """Drop the axes that a case leaves unstated."""
        return {axis: value for axis, value in axes.items() if self.unstated.get(axis) != value}

    @property
    def declaration(self) -> Declaration:
        """What a run stores about it: with its ratios' specs, and with what its report says."""
        known, ratios = built_in_declaration(self.built_in), dict[str, MetricSpec]()
        for ratio in self.ratios:
            if ratio not in ENGINE_METRICS:
                ratios |= with_interval(ratio, RATIOS.get(ratio, unjudged("x", "higher")))
        return replace(
            known,
            metrics={**ratios, **self.specs, **known.metrics},
            charts=self.charts,
            depends_on_host=known.depends_on_host or self.host_clock or self.host_bound,
        )

    @property
    def trains(self) -> bool:
        """Whether a case is whole steps of training, and not one kernel."""
        return self.any_threads and self.host_clock

    @property
    def built_in(self) -> str | None:
        """Its name, if it is one of our own benchmarks."""
        is_ours = self.set_up.__module__.startswith("hwsuites.")
        return self.name if is_ours else None


REGISTRY: dict[str, Benchmark] = {}


def _unregister(name: str) -> None:
    """Make way for a user's benchmark of this name, which is no ceiling for ours."""
    del REGISTRY[name]
    for ours in [entry for entry in REGISTRY.values() if entry.built_in]:
        REGISTRY[ours.name] = replace(ours, ceilings=[c for c in ours.ceilings if c != name])


def benchmark(
    *,
    axes: Mapping[str, Sequence[AxisValue]],
    name: str | None = None,
    defaults: Mapping[str, AxisValue] | None = None,
    metrics: Mapping[str, MetricSpec | tuple[str, Better]] | None = None,
    peers: Sequence[str] = (),
    ceiling: str | None = None,
    memory: Callable[[Case], int] = lambda case: 0,
    method_version: int = 1,
    control: Callable[[Case], Callable[[], object]] | None = None,
    charts: Sequence[ChartSpec] = (),
) -> Callable[[SetUp], SetUp]:
    """Register a set-up function. It raises NotImplementedError for an unsupported case.

    Args:
        axes: the valid values of each axis. Every benchmark also has `cache`, cold by default,
            and `cuda_graph`, off by default.
        name: what suite files call it; by default the function's name.
        defaults: the value of an axis that a suite leaves out. Without one it takes all values.
        metrics: a `MetricSpec` for each metric that the check returns. A pair such as
            ("ms", "lower") is short for one with only a unit and a better direction.
        peers: values of `impl` that are other people's code, whose failure does not fail a run.
            Speed-ups are relative to the first of them that was timed.
        ceiling: a benchmark whose best GB/s is sampled beside this one's, such as "bandwidth".
        memory: the peak bytes of a case, shared buffers included. One that cannot fit is skipped.
        method_version: raise it when the way of measuring changes.
        control: given a case, it returns a call that loads the machine as the case does, and that
            never changes. It is timed in the same rounds, and `compare` and `track` judge the
            ratio to it. Give the function another name when it does change.
        charts: a `ChartSpec` for each chart that `plot` and the page draw of its results.
    """
    all_axes = {**axes, "cache": CACHE_STATES}
    all_defaults = {**(defaults or {}), "cache": "cold"}
    if has_graph_axis := GRAPH_AXIS not in axes:
        all_axes[GRAPH_AXIS], all_defaults[GRAPH_AXIS] = (GRAPH_OFF, GRAPH_ON), GRAPH_OFF
    for axis, values in all_axes.items():
        if axis in (*LEADING_COLUMNS, "name"):
            raise ValueError(f"{axis!r} is reserved: give the axis another name")
        if isinstance(values, str) or not values:
            raise ValueError(f"axis {axis!r} needs a list of values")
        if not all(isinstance(value, AxisValue) for value in values):
            raise ValueError(f"the values of axis {axis!r} must be text, numbers or booleans")
    for axis, value in all_defaults.items():
        if value not in all_axes.get(axis, ()):
            raise ValueError(f"the default {value!r} is not a value of an axis {axis!r}")
    specs = {metric: to_spec(metric, given) for metric, given in (metrics or {}).items()}
    if not isinstance(charts, list | tuple):
        raise ValueError("charts must be a list, such as [ChartSpec('size', 'median_ms')]")
    for chart in charts:
        check_chart(chart, all_axes, specs)
    if not (control is None or callable(control)):
        raise ValueError("control must be a function that is given a case, and returns a call")

    def bound_control(case: Case) -> Control:
        assert control is not None
        return Control(getattr(control, "__name__", "control"), control(case))

    def register(set_up: SetUp) -> SetUp:
        chosen = name or set_up.__name__
        if chosen in REGISTRY and REGISTRY[chosen].set_up.__module__ != set_up.__module__:
            if REGISTRY[chosen].built_in is None or chosen in RESERVED:
                raise ValueError(f"there already is a benchmark {chosen!r}: pass another name")
            _unregister(chosen)
        declared = Benchmark(
            name=chosen,
            summary=(inspect.getdoc(set_up) or "").partition("\n")[0],
            set_up=set_up,
            axes=all_axes,
            defaults=all_defaults,
            specs=specs,
            peers=peers,
            ceilings=[ceiling] if ceiling else [],
            memory=memory,
            method_version=method_version,
            charts=tuple(charts),
            control=bound_control if control else None,
            always_controlled=control is not None,
            has_graph_axis=has_graph_axis,
            unstated={GRAPH_AXIS: GRAPH_OFF} if has_graph_axis else {},
        )
        REGISTRY[chosen] = _with_public_values(declared)
        return set_up

    return register


@dataclass(frozen=True, kw_only=True)
class Refined(Refinements):
    """Refine a benchmark. It stands above `@benchmark`, on a function of the benchmark's name."""

    # The cache states that can be measured, the default first.
    cache: Sequence[str] = CACHE_STATES
    # Whether it has the `cuda_graph` axis.
    graphs: bool = False
    # Whether the set-up is quick enough to be its own `trial`.
    tries_set_up: bool = False

    def __call__(self, set_up: SetUp) -> SetUp:
        plain = REGISTRY[set_up.__name__]
        given = {each.name: getattr(self, each.name) for each in fields(Refinements)}
        given["ceilings"] = [*plain.ceilings, *self.ceilings]
        if self.tries_set_up:
            given["trial"] = set_up
        axes = {**plain.axes, "cache": self.cache}
        defaults = {**plain.defaults, "cache": self.cache[0]}
        if self.graphs:
            given["unstated"] = {**plain.unstated, **self.unstated}
        else:
            del axes[GRAPH_AXIS], defaults[GRAPH_AXIS]
        REGISTRY[plain.name] = replace(
            plain, axes=axes, defaults=defaults, has_graph_axis=self.graphs, **given
        )
        return set_up


def _with_public_values(declared: Benchmark) -> Benchmark:
    """Give a path or a URL on an axis its public name. Only the user's code gets it whole."""
    texts = (
        value for values in declared.axes.values() for value in values if isinstance(value, str)
    )
    names: dict[Any, str] = {text: name for text in texts if (name := public_name(text)) != text}
    if not names:
        return declared
    whole: dict[AxisValue, AxisValue] = {name: text for text, name in names.items()}

    def given_whole(function: Callable[[Case], T]) -> Callable[[Case], T]:
        return wraps(function)(
            lambda case: function(
                replace(case, axes={axis: whole.get(v, v) for axis, v in case.axes.items()})
            )
        )

    return replace(
        declared,
        axes={axis: [names.get(v, v) for v in values] for axis, values in declared.axes.items()},
        defaults={axis: names.get(value, value) for axis, value in declared.defaults.items()},
        peers=[names.get(peer, peer) for peer in declared.peers],
        parsers={a: names.get for a, values in declared.axes.items() if names.keys() & {*values}},
        set_up=given_whole(declared.set_up),
        memory=given_whole(declared.memory),
        control=declared.control and given_whole(declared.control),
    )


def tell_progress(text: str) -> None:
    """Report progress, and restart the case's timeout. Never call it from timed code."""
    for listener in LISTENERS:
        listener(text)
