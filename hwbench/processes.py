"""Share work that Python's lock would hold up among several processes."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

T = TypeVar("T")

# Each takes about 100 MB.
MOST_PROCESSES = 8


class Processes(ExitStack):
    """Up to `count` of them, started when first needed. Where none can be had, this one works."""

    def __init__(self, count: int) -> None:
        super().__init__()
        # One more than there are processes, to have their next work ready.
        self.threads = ThreadPoolExecutor(count + (count > 1), initializer=block_ctrl_c)
        self._pool, self._here = None, threading.Lock()
        with suppress(OSError, NotImplementedError):
            if count > 1:
                context = multiprocessing.get_context("spawn")
                self._pool = self.enter_context(ProcessPoolExecutor(count, context, _begin))
        self.callback(self.threads.shutdown, cancel_futures=True)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Wait for a function that has no effect but its result."""
        if self._pool:
            with suppress(OSError, BrokenExecutor):
                result, remarks = self._pool.submit(_with_warnings, function, *arguments).result()
                for remark in remarks:
                    warnings.warn(remark, stacklevel=1)
                return result
        with self._here:
            return function(*arguments)


def shared_among(count: int, function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map a function, in up to `count` processes."""
    if count < 2:
        return list(map(function, items))
    with Processes(count) as pool:
        return list(pool.threads.map(lambda item: pool.call(function, item), items))


def block_ctrl_c() -> None:
    """Ctrl-C reaches the whole process group. A process that this thread starts inherits this."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _with_warnings(function: Callable[..., T], *arguments: Any) -> tuple[T, list[Warning | str]]:
    with warnings.catch_warnings(record=True) as caught:
        result = function(*arguments)
    gc.collect(0)
    # What is left is mostly modules, which even the last search at exit can pass over.
    gc.freeze()
    return result, [warning.message for warning in caught]


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Each call ends with one search for cycles, in place of thousands.
    gc.disable()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
