"""What the built-in benchmarks can declare beyond the public `benchmark`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from hwbench.planning.protocol import GRAPH_AXIS, REGISTRY, Case, Control, SetUp
from hwbench.store.schema import Axes, AxisValue, Metric


def refined(
    *,
    compared: tuple[str, ...] = ("impl",),
    if_omitted: Mapping[str, Sequence[AxisValue]] | None = None,
    unstated: Mapping[str, AxisValue] | None = None,
    ratios: Mapping[str, Axes] | None = None,
    valid: Callable[[Axes], bool] = lambda axes: True,
    kept_memory: Callable[[Case], int] = lambda case: 0,
    call_seconds: Callable[[Case], float] = lambda case: 0.0,
    trial: Callable[[Case], object] | Literal["set-up"] = lambda case: None,
    least_seconds: Callable[[Axes], float] = lambda axes: 0.0,
    run_seconds: Callable[[Case], float] = lambda case: 0.0,
    call_limit: Callable[[Axes], float | None] = lambda axes: None,
    builds_on: Sequence[str] = (),
    outlasts_budget: bool = False,
    checked_once: bool = False,
    host_clock: bool = False,
    any_threads: bool = False,
    host_bound: bool = False,
    control: Callable[[Case], Control] | None = None,
    parsers: Mapping[str, Callable[[str], AxisValue | None]] | None = None,
    resolved: Callable[[Axes], Axes] = lambda axes: axes,
    derived: Callable[[Mapping[str, Metric]], dict[str, Metric]] = lambda metrics: {},
    ceilings: Sequence[str] = (),
    is_limited_by: Callable[[str, Axes], bool] = lambda ceiling, axes: True,
    cache: Sequence[str] = ("cold", "warm"),
    graphs: bool = False,
) -> Callable[[SetUp], SetUp]:
    """Stands above `@benchmark`, on a function that has the benchmark's name.

    Args:
        compared: the axes whose values are sampled together, as one group.
        if_omitted: for an axis that has no default and can grow, the values that a suite file
            gets by leaving it out. They never change, so a stored file keeps its cases.
        unstated: for an axis that few cases use, the value at which a case leaves it out.
        ratios: for each paired ratio, such as "speedup", the axis values that turn a case into
            its baseline.
        valid: whether a combination of axis values means anything. The others are no cases.
        kept_memory: the part of `memory` that is a case's own, and that it holds while the others
            of its group run.
        call_seconds: predicts one call, in the worker. A case over `max_call_s` is skipped.
        trial: for `--dry-run`, a quick call that raises as the set-up would for a case that cannot
            run here. "set-up" says that the set-up itself is quick enough.
        least_seconds: the time that a case takes whatever the settings, for `--dry-run`.
            Such a case is left out of later passes.
        run_seconds: for `--dry-run`, predicts the whole case from a trial in the worker.
        call_limit: for some cases, a limit in place of `max_call_s`.
        builds_on: benchmarks whose records so far its set-up gets from `stored_for`. If it names
            itself, each case is stored as soon as it is checked, and its group gets those too.
        outlasts_budget: it runs to its end whatever `--budget` says, and is printed at once.
        checked_once: its check is slow, repeats exactly, and is not needed by `run`. When two
            versions are measured in turn, only the first pass calls it.
        any_threads: its calls run on any number of torch's threads, so that beside other work its
            ratios can come from the cores that are free. With `host_clock`, so can its set-up.
        host_clock: time the call on the host even on a GPU, because the host has a part in it.
            A cold case then has both caches flushed.
        host_bound: its main figure depends on the host, so the workers of other GPUs wait while
            it runs. They do so for `host_clock` too.
        control: binds a control to the buffers that a group shares. In a run of several
            passes it is sampled beside the group, in place of the ceiling.
        parsers: for an axis that takes more than its listed values, what reads one from a suite
            file. It returns None for text that is not meant as such a value.
        resolved: replaces an axis value that depends on the others, such as a usual rate.
        derived: further metrics of a timed case, from those of its check and its timing.
        ceilings: benchmarks whose best probe is sampled beside this one's. Where one compares
            an axis other than `impl`, a case picks its probe with a detail of that name.
        is_limited_by: whether a ceiling is worth sampling beside a case.
        cache: the cache states that can be measured, the default first.
        graphs: whether it has the `cuda_graph` axis.
    """

    def refine(set_up: SetUp) -> SetUp:
        plain = REGISTRY[set_up.__name__]
        axes, defaults = {**plain.axes, "cache": cache}, {**plain.defaults, "cache": cache[0]}
        if not graphs:
            del axes[GRAPH_AXIS], defaults[GRAPH_AXIS]
        REGISTRY[plain.name] = replace(
            plain,
            axes=axes,
            defaults=defaults,
            has_graph_axis=graphs,
            compared=compared,
            if_omitted=if_omitted or {},
            unstated={**(plain.unstated if graphs else {}), **(unstated or {})},
            ratios=ratios or {},
            valid=valid,
            kept_memory=kept_memory,
            call_seconds=call_seconds,
            trial=set_up if trial == "set-up" else trial,
            least_seconds=least_seconds,
            run_seconds=run_seconds,
            call_limit=call_limit,
            builds_on=builds_on,
            outlasts_budget=outlasts_budget,
            checked_once=checked_once,
            host_clock=host_clock,
            any_threads=any_threads,
            host_bound=host_bound,
            control=control,
            parsers=parsers or {},
            resolved=resolved,
            derived=derived,
            ceilings=[*plain.ceilings, *ceilings],
            is_limited_by=is_limited_by,
        )
        return set_up

    return refine
