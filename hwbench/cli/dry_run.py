"""`hwbench run --dry-run`: what would run on a device, and for roughly how long."""

from collections import Counter

from hwbench.cli.terminal import print_grid, say
from hwbench.planning.cases import group_cases
from hwbench.planning.estimates import memory_needed, seconds_needed
from hwbench.planning.protocol import USER_MODELS, USER_WORKLOADS
from hwbench.running.events import Begun
from hwbench.store.schema import Run
from hwbench.wording import counted


def print_cases(run: Run, begun: Begun, budget: float | None) -> None:
    plan, device, left_out = run.header.plan, begun.device, begun.left_out
    USER_MODELS.update(plan.models)
    USER_WORKLOADS.update(plan.workloads)
    rows, total = [], 0.0
    for group in group_cases(run.pending):
        running = [case for case in group if case.key not in left_out]
        seconds = seconds_needed(running, device, plan.settings)
        seconds = max(seconds, sum(begun.durations.get(case.key, 0) for case in running))
        total += seconds
        for case in group:
            axes = " ".join(f"{axis}={value}" for axis, value in case.axes.items())
            cost = left_out.get(case.key) or f"{seconds / len(running):.1f}"
            rows.append((case.benchmark, axes, f"{memory_needed(case, device) / 1e9:.2f}", cost))
    limit = f", which --budget cuts to {budget:g} s" if budget and budget < total else ""
    count = counted(len(rows) - len(left_out), "case")
    say(f"{count} on {device.device_class}: roughly {total:.0f} s{limit} (an estimate)", "bold")
    if left_out:
        reasons = (f"{count} {why}" for why, count in Counter(left_out.values()).items())
        say(f"Left out: {', '.join(reasons)}")
    say("")
    print_grid(("benchmark", "axes", "GB", "seconds"), rows)
