"""Read-only bandwidth: by the size of the working set, and by the number of readers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.accelerators.base import Accelerator
from hwbench.planning.protocol import Case, Timed
from hwsuites.triton_probes import tried

# Beyond this many times the last cache, the curve is flat.
_CACHE_MULTIPLE = 8
_HUGE_PAGE = 2 << 20


def read(words: Tensor, passes: int = 1, blocks: int | None = None) -> Timed:
    """Checked by the words' sum, which wraps around."""
    run: Callable[[], Tensor | int]
    if accelerator_of(words.device).probe_backend == "triton":
        run = tried(words.device, "hwsuites.hardware.read_cuda", words, passes, blocks)
    else:
        from hwsuites.hardware import read_cpu

        run = read_cpu.bind(words, passes)

    def check() -> None:
        found, wanted = int(torch.as_tensor(run()).sum()), passes * int(words.sum())
        assert (found - wanted) % 2**64 == 0, "the sum shows that not every word was read"

    return Timed(run=run, check=check, bytes_moved=passes * words.nbytes)


def reread(case: Case, size: int) -> Timed:
    """On a CPU one thread reads, so that the steps are at the sizes of one core's caches."""
    accelerator = accelerator_of(case.device)
    if size < accelerator.sizes.smallest_working_set_bytes:
        raise NotImplementedError("too small to spread over a GPU")
    words = case.shared(
        "words", lambda: _random_words(_far_past_the_cache(accelerator), accelerator)
    )
    if size > words.nbytes:
        raise NotImplementedError("far past this device's caches")
    if accelerator.is_host:
        torch.set_num_threads(1)
    timed = read(words[: size // 8], max(2, accelerator.sizes.reread_bytes // size))

    def check() -> dict[str, float]:
        timed.check()
        return {"working_set_bytes": size}

    return replace(timed, check=check)


def read_with_workers(case: Case) -> Timed:
    accelerator = accelerator_of(case.device)
    available = accelerator.worker_count()
    workers = None if case["workers"] == "all" else case["workers"]
    if workers and workers > available:
        raise NotImplementedError(f"this device has {available} {accelerator.workers_name}")
    size = max(_far_past_the_cache(accelerator), accelerator.sizes.read_bytes)
    words = case.shared("words", lambda: _random_words(size, accelerator))
    if accelerator.is_host:
        torch.set_num_threads(workers or available)
    return read(words, blocks=workers)


def _far_past_the_cache(accelerator: Accelerator) -> int:
    return -(-_CACHE_MULTIPLE * accelerator.cache_bytes() // _HUGE_PAGE) * _HUGE_PAGE


def _random_words(size: int, accelerator: Accelerator) -> Tensor:
    if size > accelerator.free_memory() / 2:
        raise NotImplementedError(f"{size / 1e9:.1f} GB is over half of the free memory")
    if not accelerator.is_host:
        return torch.empty(size // 8, dtype=torch.int64, device=accelerator.spec).random_()
    # NumPy asks for huge pages. Small ones fill a cache's sets unevenly, which blurs its step.
    spare = torch.from_numpy(np.empty((size + _HUGE_PAGE) // 8, np.int64))
    words = spare[-spare.data_ptr() % _HUGE_PAGE // 8 :][: size // 8]
    block = torch.empty(_HUGE_PAGE // 8, dtype=torch.int64).random_()
    # Pages that are equal could be merged by a hypervisor.
    torch.add(block, torch.arange(size // _HUGE_PAGE)[:, None], out=words.view(-1, len(block)))
    return words
