"""Start workers in a tenth of a second, by forking a process that has imported the libraries.

A comparison needs tens of fresh processes, and each would otherwise spend seconds importing torch.
That process runs no kernel and imports none of the code under test.
"""

import mmap
import multiprocessing
import os
import random
import sys
from collections.abc import Sequence
from multiprocessing import forkserver
from unittest import mock

from hwbench.running.worker import ignoring_ctrl_c

# A project that is one of these has to import its own copy, and so cannot share that process.
PRELOADED = frozenset({"torch", "numpy", "numba", "llvmlite", "scipy", "psutil"})
# Other systems' libraries are not safe to use after a fork.
CAN_FORK = sys.platform == "linux"

_padding: list[object] = []


def start_fork_server(modules: Sequence[str]) -> bool:
    """It imports them in the background, and ends with this process. Returns whether it started."""
    multiprocessing.set_forkserver_preload(["hwbench.running.measuring", *modules])
    # Older Pythons give the server the current folder in place of this process's search path.
    search = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONSAFEPATH": "1"}
    with mock.patch.dict(os.environ, search), ignoring_ctrl_c():
        try:
            forkserver.ensure_running()
        except OSError:
            # The path of its socket may have about 100 bytes, which a long TMPDIR exceeds.
            return False
    return True


def scatter_memory() -> None:
    """Shift where later allocations land.

    Forks of one process would all have the same layout, and a lucky one would pass for faster code.
    """
    chance = random.SystemRandom()
    _padding.append(mmap.mmap(-1, mmap.PAGESIZE * chance.randrange(1, 512)))
    for size in range(16, 1024, 16):
        _padding.extend(bytes(size) for _ in range(chance.randrange(64)))
    _padding.append(bytearray(chance.randrange(1024, 1 << 16)))
