"""The rule for "faster", which every answer and finding uses. The regression gate has its own."""

from typing import NamedTuple

from hwbench.results.numbers import ratio
from hwbench.results.result import Result

# A speed-up below this is a tie, however narrow its interval.
NOTABLE_GAIN = 1.05


class Speed(NamedTuple):
    """A speed-up over a baseline, with one result's 95% interval or the range of several."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, result: Result, metric: str = "speedup") -> "Speed":
        """Read a result's speed-up. One that it lacks is NaN, which ties with everything."""
        return cls(*(result.number(metric + part) for part in ("", "_low", "_high")))

    def __str__(self) -> str:
        return f"{ratio(self.median)}x ({ratio(self.low)}–{ratio(self.high)})"

    def beats(self, other: "Speed") -> bool:
        """Whether it is clearly faster. Anything less is a tie."""
        return self.low > other.high and self.median >= NOTABLE_GAIN * other.median

    def ties(self, other: "Speed") -> bool:
        return not (self.beats(other) or other.beats(self))


LEVEL = Speed(1.0, 1.0, 1.0)
