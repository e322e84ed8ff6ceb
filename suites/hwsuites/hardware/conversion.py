"""torch's conversions between fp32 and the narrower formats."""

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, Timed
from hwsuites.floats import DTYPES, ulp

_BLOCK = 1 << 14
_WARM_REPEATS = 32


def convert(case: Case) -> Timed:
    accelerator, dtype = accelerator_of(case.device), DTYPES[case["dtype"]]
    cache, bytes_per_element = accelerator.cache_bytes(), torch.float32.itemsize + dtype.itemsize
    if case["cache"] == "warm":
        if not accelerator.is_host:
            raise NotImplementedError("a kernel that fits a GPU's cache is mostly launch time")
        count, repeats = cache // 4 // bytes_per_element, _WARM_REPEATS
    else:
        least = accelerator.sizes.converted_elements
        count, repeats = max(least, 4 * cache // bytes_per_element), 1
    block = torch.randn(_BLOCK, dtype=torch.float32, device=case.device)
    wide = case.shared("wide", lambda: block.repeat(max(1, count // _BLOCK)))
    narrow = case.shared(dtype, lambda: wide.to(dtype))
    source, target = (wide, narrow) if case["direction"] == "from-fp32" else (narrow, wide)

    def run() -> None:
        for _ in range(repeats):
            target.copy_(source)

    def check() -> None:
        source[-_BLOCK:], target[-_BLOCK:] = block, torch.nan
        run()
        wanted, found = source[-_BLOCK:].double(), target[-_BLOCK:].double()
        allowed = ulp(wanted.abs(), dtype) / 2 if target is narrow else 0
        assert ((found - wanted).abs() <= allowed).all(), "a value was not rounded to nearest"

    elements = repeats * len(wide)
    return Timed(
        run=run,
        check=check,
        bytes_moved=bytes_per_element * elements,
        counts={"elements": elements},
    )
