"""Put the caches in a known state."""

import torch

# Replacement is not strictly least-recently-used, so one cache's worth would leave survivors.
_OVERSIZE = 3


class CacheFlusher:
    """Evicts by reading: a write would leave dirty lines for the timed code to write back."""

    def __init__(self, device: str, cache_bytes: int) -> None:
        self._buffer = torch.ones(_OVERSIZE * cache_bytes // 4, dtype=torch.float32, device=device)

    def __call__(self) -> None:
        self._buffer.sum()
