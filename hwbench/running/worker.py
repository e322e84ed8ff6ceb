"""The worker process, and the driver's handle on it. Only the worker imports torch."""

import atexit
import ctypes
import gc
import math
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from hwbench.collecting import without_collections
from hwbench.errors import InputError, describe
from hwbench.planning.protocol import LISTENERS, Case, RunInputs
from hwbench.running.orphans import end_with_parent, killing_all_it_started
from hwbench.store.schema import (
    OUT_OF_BUDGET,
    CaseKey,
    Device,
    PlannedCase,
    Record,
    Settings,
    Status,
)

T = TypeVar("T")
# Takes what a worker tells while its task goes on: how far it is, or a case to keep.
OnNews = Callable[[str | Record], None]

# What the cases of one group share.
Shared = dict[Hashable, Any]

# In place of a case's index: the engine's own work, and the ceiling's probes or the control.
ENGINE, CEILING = -1, -2


_POLL_S = 0.5
_BETWEEN_REPORTS_S = 1.0
# Long enough for an idle worker to run what its libraries do at exit.
_PARTING_S = 0.2
# For the engine's own work and its probes, which include importing torch from a slow disk.
_ENGINE_TIMEOUT_S = 600

# A worker that is killed leaves its libraries' semaphores to Python's helper process, which frees
# them and calls that a leak. The helper gets its warning options from here.
sys.warnoptions.append("ignore:resource_tracker")


@dataclass(frozen=True)
class GroupTask:
    device: Device
    cases: list[PlannedCase]
    settings: Settings
    with_noise: bool = False
    with_ceiling: bool = False
    inputs: RunInputs = field(default_factory=RunInputs)
    # From the passes so far. Their samples are pooled with the new ones.
    earlier: dict[CaseKey, Record] = field(default_factory=dict)

    def case_of(self, planned: PlannedCase, shared: Shared) -> Case:
        return Case(planned.axes, self.device.spec, _shared=shared, _inputs=self.inputs)


@dataclass(frozen=True)
class _Interim:
    news: str | Record


@dataclass(frozen=True)
class Failure:
    """Ends a task. Shared buffers may be spoilt, so the rest of the group starts again."""

    culprit: int
    status: Status
    reason: str


@dataclass(frozen=True)
class Machine:
    devices: list[Device]
    packages: dict[str, str] = field(default_factory=dict)


class Activity(ctypes.Structure):
    """Whose code the worker is in, and since when.

    It lives in shared memory, because a message would wake the driver during a measurement.
    """

    _fields_ = (("culprit", ctypes.c_int64), ("since", ctypes.c_double))

    def enter(self, culprit: int) -> None:
        self.since = time.monotonic()
        self.culprit = culprit

    def restart(self) -> None:
        """Give the same case its whole timeout again."""
        self.since = time.monotonic()


class WorkerError(RuntimeError):
    """The worker failed outside any benchmark's code."""


class Worker:
    """One process, started when needed and reused until it dies or is stopped.

    It holds a `_Session`, and each request calls a method of that.
    """

    def __init__(self, modules: Sequence[str], start_method: str = "spawn") -> None:
        self.another = partial(Worker, modules, start_method)
        self._new_session: Callable[[Activity, OnNews], object] = partial(_Session, list(modules))
        self._context: Any = multiprocessing.get_context(start_method)
        self._activity: Any = self._context.RawValue(Activity)
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None and bool(self._process.is_alive())

    def describe_machine(self) -> Machine:
        self._send("describe_machine")
        if not isinstance(reply := self._receive(), Machine):
            raise WorkerError(
                f"could not look at the devices: {reply.reason}. To measure only the CPU, set "
                "CUDA_VISIBLE_DEVICES to nothing"
            )
        return reply

    def try_device(self, device: Device, on_wait: Callable[[], None]) -> Failure | None:
        """Run a kernel: torch also lists a card that is busy, or that it has no kernels for."""
        self._send("use", device)
        failure: Failure | None = self._receive(on_wait=on_wait)
        return failure

    def call(self, function: Callable[[], T]) -> T:
        """Run a function that can be pickled, and that looks at a user's code."""
        self._send("call", function)
        reply: T | Failure = self._receive()
        if isinstance(reply, Failure):
            raise InputError(f"{reply.reason}. Make sure that it loads in plain Python")
        return reply

    def measure(
        self, task: GroupTask, deadline: float, on_wait: Callable[[], None], on_news: OnNews
    ) -> list[Record] | Failure:
        self._send("measure", task)
        timeout = task.settings.timeout_s
        reply: list[Record] | Failure = self._receive(timeout, deadline, on_wait, on_news)
        return reply

    def stop(self) -> None:
        if self._process is not None:
            with killing_all_it_started(self._process.pid):
                self._pipe.close()
                self._process.join(_PARTING_S)
                self._process.kill()
            self._process.join()
            self._process = None

    def _start(self) -> None:
        self._pipe, far_end = self._context.Pipe()
        arguments = far_end, self._activity, self._new_session
        process = self._context.Process(target=_serve, args=arguments)
        # A fork server's children inherit that order from it.
        with ignoring_ctrl_c() if self._context.get_start_method() == "spawn" else nullcontext():
            process.start()
            self._process = process
        far_end.close()

    def _send(self, method: str, *arguments: object) -> None:
        if not self.is_running:
            self.stop()
            self._start()
        self._activity.enter(ENGINE)
        self._pipe.send((method, arguments))

    def _receive(
        self,
        timeout: float = _ENGINE_TIMEOUT_S,
        deadline: float = math.inf,
        on_wait: Callable[[], None] = lambda: None,
        on_news: OnNews = lambda _: None,
    ) -> Any:
        """Return the method's result or a Failure, or raise its InputError."""
        while isinstance(reply := self._wait(timeout, deadline, on_wait), _Interim):
            on_news(reply.news)
        if isinstance(reply, InputError):
            raise reply
        # A wrong answer may come from a stray write, and a CUDA error outlives its kernel.
        if isinstance(reply, Failure):
            self.stop()
        return reply

    def _wait(self, timeout: float, deadline: float, on_wait: Callable[[], None]) -> Any:
        while not self._pipe.poll(max(0, min(_POLL_S, deadline - time.monotonic()))):
            culprit = self._activity.culprit
            limit = timeout if culprit >= 0 else max(timeout, _ENGINE_TIMEOUT_S)
            if time.monotonic() - self._activity.since > limit:
                return Failure(culprit, "timeout", f"no answer in {limit:g} s (timeout_s)")
            if time.monotonic() >= deadline:
                return Failure(ENGINE, "skipped", OUT_OF_BUDGET)
            on_wait()
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_POLL_S * 10)
            return Failure(self._activity.culprit, "crashed", _death(self._process.exitcode))


@contextmanager
def ignoring_ctrl_c() -> Iterator[None]:
    """Ignore Ctrl-C, which reaches the whole process group. A child inherits that order."""
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread may give that order. The others block the signal.
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _death(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"the worker exited with status {exit_code}"
    cause = signal.Signals(-exit_code).name
    hint = ", which the system sends when memory runs out" if cause == "SIGKILL" else ""
    return f"the worker was killed by {cause}{hint}"


def _serve(
    pipe: Connection, activity: Activity, new_session: Callable[[Activity, OnNews], object]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _send_output_to_stderr()
    end_with_parent()
    session = new_session(activity, lambda news: pipe.send(_Interim(news)))
    last_report = time.monotonic()

    def report(text: str) -> None:
        nonlocal last_report
        activity.restart()
        if activity.since - last_report >= _BETWEEN_REPORTS_S:
            last_report = activity.since
            pipe.send(_Interim(text))

    def answer(method: str, arguments: tuple[object, ...]) -> object:
        try:
            return getattr(session, method)(*arguments)
        except InputError as error:
            return error
        except Exception as error:
            return Failure(ENGINE, "crashed", describe(error))

    LISTENERS.append(report)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(answer(*pipe.recv()))


def _send_output_to_stderr() -> None:
    """Keep what a benchmark prints out of the data on stdout, and from failing on a closed pipe."""
    mode = os.fstat(2).st_mode
    if sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        # A relay also shields the programs that a benchmark starts. It is no child of the worker,
        # so that it is not killed before it has passed the last words on.
        relay = ["/bin/sh", "-c", "exec 3<&0; (cat; cat >/dev/null) <&3 2>/dev/null &"]
        with subprocess.Popen(relay, stdin=subprocess.PIPE, stdout=2, start_new_session=True) as sh:
            assert sh.stdin is not None
            os.dup2(sh.stdin.fileno(), 2)
    os.dup2(2, 1)


class _Session:
    """What the process keeps from one request to the next."""

    def __init__(self, modules: list[str], activity: Activity, keep: OnNews) -> None:
        with without_collections():
            from hwbench.running import measuring

            # Each group begins with a collection, which need not walk through torch again.
            gc.freeze()
        # Triton would report its frozen objects as leaks.
        atexit.register(gc.unfreeze)
        for module in modules:
            import_module(module)
        self.describe_machine = measuring.describe_machine
        self._new_bench = partial(measuring.Bench, activity=activity, keep=keep)
        # A worker has one device, so there is at most one of these.
        self._benches: dict[int, measuring.Bench] = {}

    def call(self, function: Callable[[], object]) -> object:
        return function()

    def use(self, device: Device) -> None:
        if device.threads not in self._benches:
            # Its share of the host's threads has changed. The old one gives its memory up first.
            self._benches.clear()
            self._benches[device.threads] = self._new_bench(device)

    def measure(self, task: GroupTask) -> list[Record] | Failure:
        self.use(task.device)
        return self._benches[task.device.threads].measure(task)
