"""What a host reports while it measures. Only the process that the user started writes files."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from hwbench.processes import block_ctrl_c
from hwbench.store.schema import CaseKey, Device, Header, PlannedCase, Record

_QUIET_S = 0.5


@dataclass(frozen=True)
class Begun:
    header: Header
    # As it is now: a card's index may have changed since the header was written.
    device: Device
    # The cluster's name for the host. It is for the terminal, and never stored.
    node: str | None = None
    # In a dry run, the cases that would not run here, each with a word or two on why.
    left_out: dict[CaseKey, str] = field(default_factory=dict)
    # And the seconds that a trial foretells for the others.
    durations: dict[CaseKey, float] = field(default_factory=dict)


@dataclass(frozen=True)
class GroupStarted:
    run_id: str
    group: list[PlannedCase]


@dataclass(frozen=True)
class Advanced:
    """How far a long case has come."""

    run_id: str
    text: str


@dataclass(frozen=True)
class Measured:
    run_id: str
    records: list[Record]


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Setback:
    """Ends the work of one device or node. The others go on."""

    text: str


@dataclass(frozen=True)
class Quiet:
    """Nothing has happened for a moment."""


Event = Begun | GroupStarted | Advanced | Measured | Notice | Setback | Quiet
# The reader sets a threading.Event when it gets there. None says that a reporter has ended.
_Item = Event | threading.Event | BaseException | None


class AbandonedError(Exception):
    """Nobody reads the stream any more."""


class Outbox:
    def __init__(self) -> None:
        self.items: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self.abandoned = threading.Event()

    def send(self, event: Event) -> None:
        self.require_reader()
        self.items.put(event)

    def wait_until_read(self) -> None:
        """Wait until the reader has dealt with all that was sent."""
        self.items.put(reached := threading.Event())
        while not reached.wait(_QUIET_S):
            self.require_reader()

    def require_reader(self) -> None:
        """Raise if nobody reads. A reporter that waits calls this often, so Ctrl-C ends it soon."""
        if self.abandoned.is_set():
            raise AbandonedError


def merged(reporters: Sequence[Callable[[Outbox], None]]) -> Generator[Event, None, None]:
    """Run each reporter in a thread. Closing the stream ends them, and waits for that."""
    outbox, threads = Outbox(), []
    try:
        for reporter in reporters:
            thread = threading.Thread(target=_report, args=(reporter, outbox), daemon=True)
            thread.start()
            threads.append(thread)
        working = len(threads)
        while working:
            try:
                item = outbox.items.get(timeout=_QUIET_S)
            except queue.Empty:
                item = Quiet()
            if item is None:
                working -= 1
            elif isinstance(item, BaseException):
                raise item
            elif isinstance(item, threading.Event):
                item.set()
            else:
                yield item
    finally:
        outbox.abandoned.set()
        for thread in threads:
            thread.join()


def _report(reporter: Callable[[Outbox], None], outbox: Outbox) -> None:
    block_ctrl_c()
    try:
        reporter(outbox)
    except BaseException as error:
        outbox.items.put(error)
    else:
        outbox.items.put(None)
