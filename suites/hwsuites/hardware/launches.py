"""The fixed cost of starting work from Python."""

from collections.abc import Callable
from functools import partial

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Timed

# Few enough to fit a GPU's launch queue.
_IN_A_ROW = 200


def launches(way: str, device: str) -> Timed:
    accelerator = accelerator_of(device)
    if not {"graph": accelerator.has_graphs, "thread-pool": accelerator.is_host}.get(way, True):
        raise NotImplementedError("graphs are for GPUs, and the thread pool is a CPU's")
    if way == "thread-pool":
        return _wake_threads()
    count = 1 if way == "single" else _IN_A_ROW
    counter, one = torch.ones(2, 1, dtype=torch.int64, device=device)
    run = _repeated(partial(counter.add_, one), count)
    if way == "graph":
        run = accelerator.captured(run, before=lambda: None)

    def check() -> None:
        before = int(counter)
        run()
        assert int(counter) == before + count, "not every launch took effect"

    return Timed(run=run, check=check, counts={"launches": count})


def _wake_threads() -> Timed:
    """Start every thread on a few words, and wait for all of them."""
    from hwsuites.hardware.read_cpu import STEP
    from hwsuites.hardware.reading import read

    tiny = read(torch.arange(STEP))
    run = _repeated(tiny.run, _IN_A_ROW)
    return Timed(run=run, check=tiny.check, counts={"launches": _IN_A_ROW})


def _repeated(launch: Callable[[], object], count: int) -> Callable[[], object]:
    def run() -> None:
        for _ in range(count):
            launch()

    return launch if count == 1 else run
