"""The bandwidth probes and their buffers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Timed
from hwsuites.hardware.reading import read
from hwsuites.triton_probes import tried

# Each stream is at least twice the cache, so even a copy works on four times the cache.
_CACHE_MULTIPLE = 2
BLOCK = 1 << 16
# Streams that lie a power of two apart collide in the L1 cache: half the rate on a Zen 3.
_STAGGER_BLOCKS = 37
_CHECK_STRIDE = 4093


class Streams:
    def __init__(self, device: str) -> None:
        accelerator = accelerator_of(device)
        wanted, free = accelerator.sizes.stream_bytes, accelerator.free_memory()
        size = max(min(wanted, free // 32), _CACHE_MULTIPLE * accelerator.cache_bytes())
        if 4 * size > free / 2:
            raise NotImplementedError(f"{4 * size / 1e9:.1f} GB is over half of the free memory")
        count = (size // (4 * BLOCK) + _STAGGER_BLOCKS) * BLOCK
        block = torch.rand(4, BLOCK, dtype=torch.float32, device=device) + 1
        # The first stream is only ever read.
        self._streams = [values.repeat(count // BLOCK) for values in block]

    def probe(self, name: str) -> Timed:
        source, a, b, c = self._streams
        run: Callable[[], object]
        if name == "read":
            return _in_turn([read(stream.view(torch.int64)) for stream in self._streams])
        if name == "copy":
            run, passes = partial(a.copy_, source), 2
        elif name == "triad":
            run, passes = partial(torch.add, source, b, alpha=3, out=a), 3
        else:
            run, passes = _in_place(source, a, b, c, prefetch=name == "inplace-prefetch"), 7

        def check() -> None:
            s, x, y, z = self._sampled()
            expected = {"copy": [s, s, y, z], "triad": [s, s + 3 * y, y, z]}
            run()
            for found, wanted in zip(
                self._sampled(), expected.get(name, [s, s - x, s - y, s - z]), strict=True
            ):
                torch.testing.assert_close(found, wanted)

        return Timed(run=run, check=check, bytes_moved=passes * source.nbytes)

    def _sampled(self) -> list[Tensor]:
        return [torch.cat([s[::_CHECK_STRIDE], s[-BLOCK:]]) for s in self._streams]


def _in_turn(parts: list[Timed]) -> Timed:
    def check() -> None:
        for part in parts:
            part.check()

    return Timed(
        run=lambda: [part.run() for part in parts],
        check=check,
        bytes_moved=sum(part.bytes_moved for part in parts),
    )


def _in_place(*streams: Tensor, prefetch: bool) -> Callable[[], object]:
    """Four reads and three writes, x = source - x, with no line fetched only to be overwritten."""
    accelerator = accelerator_of(streams[0].device)
    if prefetch and not accelerator.has_software_prefetch:
        raise NotImplementedError("software prefetch is for CPUs")
    if accelerator.probe_backend == "triton":
        return tried(streams[0].device, "hwsuites.hardware.inplace_cuda", streams)
    from hwsuites.hardware.inplace_cpu import bind

    return bind(streams, prefetch)
