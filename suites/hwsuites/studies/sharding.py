"""Start two ranks on this host, and time a step from the order to the last rank's answer."""

import json
import os
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, Timed
from hwbench.store.schema import Axes
from hwsuites import ITEMSIZES
from hwsuites.optimizer.shapes import sizes_of

RANKS = 2
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}


def require_support(case: Case) -> None:
    if not accelerator_of(case.device).is_host:
        raise NotImplementedError("its two ranks share a CPU")
    distributed = torch.distributed
    if not (
        sys.platform in _LOOPBACK and distributed.is_available() and distributed.is_gloo_available()
    ):
        raise NotImplementedError("this torch has no Gloo on the loopback interface")


class _Ranks:
    """They meet through a file, talk over the loopback interface, and end when their input does."""

    def __init__(self, case: Case) -> None:
        folder = tempfile.TemporaryDirectory(prefix="hwbench-ranks-")
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": _LOOPBACK[sys.platform],
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // RANKS)),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-m", "hwsuites.studies.sharding_rank"]
        command += [str(Path(folder.name, "store")), case["shapes"], case["dtype"], str(RANKS)]
        pipe = subprocess.PIPE
        self._processes: list[Any] = [
            subprocess.Popen(
                [*command, str(rank)], env=environment, stdin=pipe, stdout=pipe, text=True
            )
            for rank in range(RANKS)
        ]
        weakref.finalize(self, _end, self._processes, folder)

    def order(self, action: str, impl: str) -> list[Any]:
        for process in self._processes:
            print(action, impl, file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self._processes]
        if not all(lines):
            raise RuntimeError("a rank has ended: its error is in the worker's output")
        return list(map(json.loads, lines))


def _end(processes: list[Any], folder: tempfile.TemporaryDirectory[str]) -> None:
    for process in processes:
        process.kill()
        process.communicate()
    folder.cleanup()


def sharded_step(case: Case) -> Timed:
    require_support(case)
    ranks, impl = case.shared("ranks", lambda: _Ranks(case)), case["impl"]
    details: Axes = {"ranks": RANKS}

    def check() -> dict[str, float]:
        answers = ranks.order("check", impl)
        for rank, answer in enumerate(answers):
            assert not answer["fault"], f"on rank {rank}, {answer['fault']}"
        details["backend"] = answers[0]["backend"]
        return {"rel_error": max(answer["rel_error"] for answer in answers)}

    count = sum(sizes_of(case["shapes"]))
    return Timed(
        run=lambda: ranks.order("step", impl),
        check=check,
        # The gradient is read, and the weight and both moments are read and written.
        bytes_moved=7 * ITEMSIZES[case["dtype"]] * count,
        counts={"params": count},
        details=details,
    )
