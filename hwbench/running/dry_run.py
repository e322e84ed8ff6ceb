"""Find out, inside a worker, which cases a run would leave out, and how long the others take."""

from collections.abc import Hashable, Sequence
from typing import Any

from hwbench.errors import UnavailableError
from hwbench.planning.cases import group_cases
from hwbench.planning.estimates import memory_shortfall, time_excess
from hwbench.planning.protocol import REGISTRY, USER_MODELS, USER_WORKLOADS, Case, in_a_graph
from hwbench.store.schema import CaseKey, Device, Plan, PlannedCase


def left_out(plan: Plan, cases: Sequence[PlannedCase], device: Device) -> dict[CaseKey, str]:
    """Why, for each. A user's set-up is never called, so what it would refuse stays unknown."""
    import torch

    from hwbench.accelerators import accelerator_of
    from hwbench.running.switches import current_switches, switched_to

    USER_MODELS.update(plan.models)
    USER_WORKLOADS.update(plan.workloads)
    torch.set_num_threads(device.threads)
    accelerator = accelerator_of(device.spec)
    accelerator.make_current()
    free, reasons = accelerator.free_memory(), {}

    def why_not(case: PlannedCase, beside: list[PlannedCase], shared: dict[Hashable, Any]) -> str:
        benchmark = REGISTRY[case.benchmark]
        if memory_shortfall(case, beside, device, free):
            return "will not fit"
        if time_excess(case, device, plan.settings):
            return "too slow"
        if benchmark.has_graph_axis and in_a_graph(case.axes) and not accelerator.has_graphs:
            return "unsupported"
        try:
            benchmark.trial(Case(case.axes, device.spec, _shared=shared))
        except UnavailableError:
            return "not installed"
        except NotImplementedError:
            return "unsupported"
        return ""

    for group in group_cases(cases):
        running: list[PlannedCase] = []
        shared: dict[Hashable, Any] = {}
        for case in group:
            with switched_to(current_switches()):
                if reason := why_not(case, running, shared):
                    reasons[case.key] = reason
                else:
                    running.append(case)
    return reasons


def durations(cases: Sequence[PlannedCase], device: Device) -> dict[CaseKey, float]:
    """In seconds, of the cases whose benchmark tries them out. It follows `left_out`."""
    return {c.key: REGISTRY[c.benchmark].run_seconds(Case(c.axes, device.spec)) for c in cases}
