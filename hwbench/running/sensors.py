"""Take a GPU's telemetry beside a case. Without a card that NVML knows, there is none."""

from collections.abc import Callable
from typing import TypeVar

from hwbench.hardware.nvml import Card
from hwbench.hardware.telemetry import Watch
from hwbench.planning.protocol import Timed
from hwbench.store.schema import AxisValue, Metric
from hwbench.timing.clocks import seconds_per_call

T = TypeVar("T")

_TIMING_BEFORE_S = 0.01
_MOST_OF_A_STEP_IN_BEFORE = 0.05


class Sensors:
    def __init__(self, card: Card | None) -> None:
        self._card = card if card and card.found else None

    def beside(
        self, work: Callable[[], T], last_s: float
    ) -> tuple[T, dict[str, Metric], dict[str, AxisValue]]:
        """The result of work that lasts long enough by itself, and the telemetry of its end."""
        if self._card is None:
            return work(), {}, {}
        with Watch(self._card) as watch:
            result = work()
        return result, *watch.summary(step_s=None, last_s=last_s)

    def under_load(
        self, timed: Timed, seconds: float
    ) -> tuple[dict[str, Metric], dict[str, AxisValue]]:
        """From a loop of its own: sensors are too slow to tell interleaved samples apart."""
        if self._card is None:
            return {}, {}
        needs_before = timed.before is not Timed.before and getattr(timed, "needs_before", True)
        before = timed.before if needs_before else lambda: None
        before_s = seconds_per_call(before, _TIMING_BEFORE_S) if needs_before else 0.0
        timed.before()
        with Watch(self._card) as watch:
            step_s = seconds_per_call(lambda: (before(), timed.run()), seconds)
        metrics, details = watch.summary(step_s)
        # The sensors cannot tell the preparation from the call, and the card may idle through it.
        if "power_reliable" in details and before_s > _MOST_OF_A_STEP_IN_BEFORE * step_s:
            details |= {"power_reliable": False, "power_includes_preparation": True}
        return metrics, details
