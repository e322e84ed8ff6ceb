"""The ceiling: an update's memory accesses, on its own buffers, with no arithmetic or ordering.

For each index the probe reads the gradient's row, and rewrites the table's row and the
accumulator. It flips only lowest bits, so the values stay fit for the other cases.
"""

from collections.abc import Callable

import torch

from hwbench.accelerators import accelerator_of
from hwbench.timing.clocks import least_seconds
from hwsuites.embedding.updates import Table
from hwsuites.triton_probes import tried

_DISTANCES = (4, 8, 16, 32)


def bind_probe(table: Table, *, presorted: bool, reads_counter: bool) -> Callable[[], None]:
    rows, positions = table.indices.sort(stable=True) if presorted else (table.indices, None)
    weight, grad, state = (t.view(torch.int32) for t in (table.weight, table.grad, table.state))
    counter = table.counter.view(torch.int64) if reads_counter else None
    tensors = weight, state, grad, counter, rows, positions
    if accelerator_of(weight.device).probe_backend == "triton":
        return tried(weight.device, "hwsuites.embedding.probe_cuda", *tensors)

    from hwsuites.embedding import probe_cpu

    candidates = [probe_cpu.bind(*tensors, distance) for distance in _DISTANCES]
    best = least_seconds(candidates, rounds=2)
    return candidates[best.index(min(best))]
