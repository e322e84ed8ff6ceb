"""Loaded as a benchmark plug-in by the calibrations: on a CPU, kernels take longer.

Each call stays busy for a further share of its own time. Stepping a tenth more parameters instead
costs 12% to 18%, for the second launch, and so would flatter the gate.
"""

import random
from dataclasses import replace
from functools import wraps
from time import perf_counter

import hwsuites.embedding.benchmark
import hwsuites.optimizer.benchmark  # noqa: F401
from hwbench.planning.protocol import REGISTRY, Case, Timed

# `calibrate.py` adds its own: the slowdown, the share of the cases that it strikes, and their seed.
PERCENT, SHARE, SEED = 10, 1.0, 0


def _slow_down(name: str) -> None:
    set_up = REGISTRY[name].set_up

    @wraps(set_up)
    def slowed(case: Case) -> Timed:
        timed = set_up(case)
        assert isinstance(timed, Timed)
        percent = PERCENT * (random.Random(f"{SEED} {case.axes}").random() < SHARE)

        def run() -> None:
            start = perf_counter()
            timed.run()
            end = start + (1 + percent / 100) * (perf_counter() - start)
            while perf_counter() < end:
                pass

        return replace(timed, run=run, details={**timed.details, "slowed_pct": percent})

    REGISTRY[name] = replace(REGISTRY[name], set_up=slowed)


_slow_down("optimizer")
_slow_down("rowwise_adagrad")
