"""The sentences about a device: a finding under its tables, and a line of its answer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum

from hwbench.device_kinds import DeviceKind
from hwbench.results.result import Result, ids_of


@dataclass(frozen=True)
class Finding:
    text: str
    warning: bool = False
    results: tuple[str, ...] = ()

    def based_on(self, *results: Result) -> "Finding":
        """A sentence is read without its table, so it must carry the table's doubts."""
        doubt = " (!) Other work disturbed this." if any(r.disturbed for r in results) else ""
        return Finding(self.text + doubt, self.warning, tuple(ids_of(results)))


class Section(Enum):
    """In the order in which they are read. The value is the word that stands before them."""

    USE = "Use"
    OR = "Or"
    AVOID = "Avoid"
    SCREENING = "Screening"
    SURE = "How sure"
    REDUCTION = "Reduction"
    KERNELS = "Optimizer"
    HARDWARE = "Hardware"
    HEALTH = "Health"
    RESULTS = "Results"
    PROBLEMS = "Problems"
    NEXT = "Next"


@dataclass(frozen=True)
class Statement:
    section: Section
    text: str
    _: KW_ONLY
    # When the screen is full, the highest rank goes first. 0 stays for as long as its device does.
    rank: int
    results: tuple[str, ...] = ()
    # The lines that apply its advice on a kind of device.
    code: Callable[[DeviceKind], list[str]] = lambda kind: []
    # Whether that code is a second way to apply the statement before it.
    is_second_way: bool = False
    # What to type. The text then says why.
    command: str = ""


def stated(section: Section, text: str, *results: Result, rank: int) -> Statement:
    return of_finding(section, Finding(text).based_on(*results), rank)


def of_finding(section: Section, finding: Finding, rank: int) -> Statement:
    return Statement(section, finding.text, rank=rank, results=finding.results)
