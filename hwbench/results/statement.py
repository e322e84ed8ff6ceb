"""One line of a device's answer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from enum import Enum

from hwbench.device_kinds import DeviceKind
from hwbench.results.finding import Finding
from hwbench.results.result import Result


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
