"""Leave nothing running: an orphan would keep the device busy under the next measurement."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def end_with_parent() -> None:
    """Make this worker, and whatever it starts, end when the command does, however that dies."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "win32":
        threading.Thread(target=lambda: (parent.join(), os._exit(1)), daemon=True).start()
        return
    os.setsid()
    # Not a thread, which could not run while a kernel holds the GIL. The shell waits for the end of
    # a pipe that only the parent holds open, and then kills its process group, which is ours.
    subprocess.Popen(
        ["/bin/sh", "-c", "while read -r _; do :; done; kill -9 0"],
        stdin=parent.sentinel,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


@contextmanager
def killing_all_it_started(worker: int) -> Iterator[None]:
    """For the block that ends a worker, whose children can only be listed while it lives."""
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(worker).children(recursive=True)
    try:
        yield
    finally:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker, signal.SIGKILL)
        # Some may have left its group.
        for child in children:
            with suppress(psutil.Error):
                child.kill()
