"""A user's benchmark, in which `impl` chooses how to misbehave."""

import ctypes
import itertools
import multiprocessing
import os
import subprocess
import time

import hwbench
from hwbench.errors import UnavailableError

KEPT = []
BEHAVIOURS = [
    *("good", "peer", "one-thread", "prints", "tf32", "locks"),
    *("wrong", "wrong-peer", "raises", "segfaults", "segfaults-later", "hangs", "exhausts"),
    *("unsupported", "unavailable", "huge", "answers-false"),
    *("holds-the-gil", "leaks-and-hangs"),
]


@hwbench.benchmark(
    axes={"n": list(range(1, 41)), "impl": BEHAVIOURS},
    defaults={"n": 1},
    metrics={"total": ("", "neither")},
    peers=["peer", "wrong-peer"],
    memory=lambda case: 1 << 50 if case["impl"] == "huge" else 0,
)
def toy(case):
    """Adds numbers up."""
    import torch

    impl, calls = case["impl"], itertools.count()
    if impl == "unsupported":
        raise NotImplementedError("not on this device")
    if impl == "unavailable":
        raise UnavailableError("install the abacus")
    if impl == "one-thread":
        torch.set_num_threads(1)
    if impl in ("locks", "leaks-and-hangs"):
        KEPT.append(multiprocessing.Lock())
    if impl == "tf32":
        torch.set_float32_matmul_precision("high")
    threads = torch.get_num_threads()
    numbers = case.shared("numbers", lambda: torch.ones(case["n"], device=case.device))

    def run():
        assert torch.get_num_threads() == threads
        assert torch.backends.cuda.matmul.allow_tf32 == (impl == "tf32")
        if impl == "segfaults" or (impl == "segfaults-later" and next(calls) > 4):
            ctypes.string_at(0)
        elif impl in ("hangs", "leaks-and-hangs"):
            time.sleep(600)
        elif impl == "holds-the-gil":
            started = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (0, 1)]
            print("pids", os.getpid(), *(process.pid for process in started), flush=True)
            ctypes.PyDLL(None).sleep(600)
        elif impl == "raises":
            raise OSError(f"cannot open {__file__}")
        elif impl == "exhausts":
            torch.empty(1 << 55, device=case.device)
        elif impl == "prints":
            print("chatter", flush=True)
        elif impl.startswith("wrong"):
            numbers.mul_(2)
        return numbers.sum()

    def check():
        total = float(run())
        assert total == case["n"], f"got {total:g}"
        return False if impl == "answers-false" else {"total": total}

    return hwbench.Timed(
        run=run,
        check=check,
        bytes_moved=numbers.nbytes,
        flops=case["n"],
        details={"source": __file__, "tolerance": 0.5, "limit": float("inf")},
    )
