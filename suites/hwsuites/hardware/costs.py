"""What launches, transfers, conversions, new tensors and denormals cost.

On a CPU, the first write to a new tensor faults in each of its pages, and dropout draws a random
number for each value. Both differ severalfold from one machine to the next.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.hardware.host import release_freed_memory
from hwbench.planning.protocol import Case, Timed
from hwbench.store.schema import Axes
from hwsuites.floats import DTYPES, ulp

# Few enough to fit a GPU's launch queue.
_IN_A_ROW = 200
_BLOCK = 1 << 14
_WARM_REPEATS = 32
# 64 MiB. glibc keeps smaller blocks for reuse, whose pages are then in place already.
_ELEMENTS = 1 << 24
_DRAWN, _KEPT = 1 << 21, 0.9
_REPEATS = {"mul": 32, "linear": 2}
# Every format has this many positive denormal numbers. bf16 has no more.
_LARGEST_MULTIPLE = 127
_NORMAL_UNIT = 2.0**-6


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
    from hwsuites.hardware.cpu_probes import STEP
    from hwsuites.hardware.memory import read

    tiny = read(torch.arange(STEP))
    run = _repeated(tiny.run, _IN_A_ROW)
    return Timed(run=run, check=tiny.check, counts={"launches": _IN_A_ROW})


def _repeated(launch: Callable[[], object], count: int) -> Callable[[], object]:
    def run() -> None:
        for _ in range(count):
            launch()

    return launch if count == 1 else run


def copy_across(case: Case, size: int) -> Timed:
    host = torch.empty(size // 8, dtype=torch.int64, pin_memory=case["host_memory"] == "pinned")
    on_device = case.shared("buffer", lambda: torch.empty_like(host, device=case.device))
    source, target = (host, on_device) if case["direction"] == "to-device" else (on_device, host)
    run = partial(target.copy_, source, non_blocking=False)

    def check() -> None:
        source.random_()
        target.zero_()
        run()
        assert torch.equal(source.cpu(), target.cpu()), "the copy differs from its source"

    return Timed(run=run, check=check, bytes_moved=size)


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
    run = _repeated(partial(target.copy_, source), repeats)

    def check() -> None:
        source[-_BLOCK:], target[-_BLOCK:] = block, torch.nan
        run()
        wanted, found = source[-_BLOCK:].double(), target[-_BLOCK:].double()
        allowed = ulp(wanted.abs(), dtype) / 2 if target is narrow else 0
        assert ((found - wanted).abs() <= allowed).all(), "a value was not rounded to nearest"

    elements = repeats * len(wide)
    moved = bytes_per_element * elements
    return Timed(run=run, check=check, bytes_moved=moved, counts={"elements": elements})


def fill(case: Case) -> Timed:
    way = case["fill"]
    count = _DRAWN if way == "dropout-mask" else _ELEMENTS
    existing = case.shared("existing", lambda: torch.zeros(_ELEMENTS, device=case.device))[:count]

    def run() -> Tensor:
        if way == "dropout-mask":
            return existing.bernoulli_(_KEPT)
        return (torch.empty_like(existing) if way == "new" else existing).fill_(1)

    def check() -> None:
        existing.zero_()
        share = int(run().count_nonzero()) / count
        wanted, allowed = (_KEPT, 0.01) if way == "dropout-mask" else (1, 0)
        assert abs(share - wanted) <= allowed, f"{share:.1%} of the values were set"

    # Earlier cases may have left a gap in the heap that holds even this, with its pages in place.
    is_mapped = way == "new" and accelerator_of(case.device).is_host
    before = release_freed_memory if is_mapped else Timed.before
    return Timed(run=run, check=check, before=before, counts={"elements": count})


def compute_on(case: Case) -> Timed:
    """Compute on whole multiples of a unit, whose exact results are known without denormals."""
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
    details: Axes = {}

    def check() -> None:
        found = once().cpu().double() / unit
        flushed = case["inputs"] == "denormal" and not found.any()
        if case["inputs"] == "denormal":
            details["flushed_to_zero"] = flushed
        if not flushed:
            torch.testing.assert_close(found, wanted, rtol=limits.eps, atol=0)

    return Timed(run=_repeated(once, _REPEATS[case["op"]]), check=check, details=details)
