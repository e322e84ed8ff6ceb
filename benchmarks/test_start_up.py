"""From starting Python to the end of the first step, once the kernels are cached."""

import statistics
import time

import pytest

from tests.processes import output_of

FIRST_STEP = """
import torch
{make}
w = torch.ones(1000, device="{device}")
w.grad = torch.ones_like(w)
make([w]).step()
print(w[0].item())
"""
OURS = "from hwoptim import AdamW as make"
TORCHS = "make = lambda params: torch.optim.AdamW(params, fused=True)"


@pytest.mark.benchmark(group="start-up")
def test_first_step_of_a_second_process(benchmark, report, device):
    ours, theirs = (FIRST_STEP.format(make=make, device=device.spec) for make in (OURS, TORCHS))
    assert float(output_of(ours)) == pytest.approx(float(output_of(theirs)))
    peer_seconds = []

    def time_the_peer():
        start = time.perf_counter()
        output_of(theirs)
        peer_seconds.append(time.perf_counter() - start)

    benchmark.pedantic(lambda: output_of(ours), setup=time_the_peer, rounds=9)
    if benchmark.enabled:
        pairs = zip(benchmark.stats.stats.data, peer_seconds, strict=True)
        report(seconds_later=statistics.median(own - peer for own, peer in pairs))
