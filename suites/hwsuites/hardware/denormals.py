"""Arithmetic on numbers below the normal range, which some processors hand to microcode."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, Timed
from hwbench.store.schema import AxisValue
from hwsuites.floats import DTYPES

_REPEATS = {"mul": 32, "linear": 2}
# Every format has this many positive denormal numbers. bf16 has no more.
_LARGEST_MULTIPLE = 127
_NORMAL_UNIT = 2.0**-6


def compute_on(case: Case) -> Timed:
    """Inputs are whole multiples of a unit, so the exact results are known without denormals."""
    accelerator = accelerator_of(case.device)
    accelerator.set_gemm_mode("strict")
    dtype, sizes = DTYPES[case["dtype"]], accelerator.sizes
    side = sizes.elementwise_side if case["op"] == "mul" else sizes.product_side
    limits = torch.finfo(dtype)
    unit = limits.smallest_normal * limits.eps if case["inputs"] == "denormal" else _NORMAL_UNIT
    multiples = torch.randint(1, _LARGEST_MULTIPLE + 1, (side, side), dtype=torch.float64)
    signs = 2 * torch.randint(2, (side, side), dtype=torch.float64) - 1
    values, factors = ((x.to(dtype).to(case.device)) for x in (multiples * unit, signs))

    once: Callable[[], Tensor]
    if case["op"] == "mul":
        once = partial(torch.mul, values, factors, out=torch.empty_like(values))
        wanted = multiples * signs
    else:
        once, wanted = partial(torch.nn.functional.linear, values, factors), multiples @ signs.T
    details: dict[str, AxisValue] = {}

    def run() -> None:
        for _ in range(_REPEATS[case["op"]]):
            once()

    def check() -> None:
        found = once().cpu().double() / unit
        flushed = case["inputs"] == "denormal" and not found.any()
        if case["inputs"] == "denormal":
            details["flushed_to_zero"] = flushed
        if not flushed:
            torch.testing.assert_close(found, wanted, rtol=limits.eps, atol=0)

    return Timed(run=run, check=check, details=details)
