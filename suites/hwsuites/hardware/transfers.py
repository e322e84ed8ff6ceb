"""Copies between the host and a GPU."""

import torch

from hwbench.planning.protocol import Case, Timed


def copy_across(case: Case, size: int) -> Timed:
    host = torch.empty(size // 8, dtype=torch.int64, pin_memory=case["host_memory"] == "pinned")
    on_device = case.shared("buffer", lambda: torch.empty_like(host, device=case.device))
    source, target = (host, on_device) if case["direction"] == "to-device" else (on_device, host)

    def run() -> None:
        target.copy_(source, non_blocking=False)

    def check() -> None:
        source.random_()
        target.zero_()
        run()
        assert torch.equal(source.cpu(), target.cpu()), "the copy differs from its source"

    return Timed(run=run, check=check, bytes_moved=size)
