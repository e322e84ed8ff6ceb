"""The tensor-core emulation, in turn with torch's fp32 product on the same threads."""

import time

import pytest
import torch

from hwbench.timing.sampling import paired_ratio
from hwsuites.gemm.emulation import tensor_core_mm


@pytest.mark.benchmark(group="tensor cores, 1024 cubed in bf16")
@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_emulated_product(benchmark, report, gpu):
    a, b = torch.randn(2, 1024, 1024)
    narrow, seconds = (a.bfloat16(), b.bfloat16()), []
    torch.testing.assert_close(
        tensor_core_mm(*narrow, gpu=gpu), narrow[0].float() @ narrow[1].float(), rtol=0, atol=1e-3
    )

    def time_torch():
        start = time.perf_counter()
        a @ b
        seconds.append(time.perf_counter() - start)

    benchmark.pedantic(lambda: tensor_core_mm(*narrow, gpu=gpu), setup=time_torch, rounds=15)
    if benchmark.enabled:
        times_as_long, low, high = paired_ratio(benchmark.stats.stats.data, seconds)
        report(times_as_long=times_as_long, low=low, high=high)
