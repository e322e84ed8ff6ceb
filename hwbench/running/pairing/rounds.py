"""Take one pass's samples of a group, with the two sides of each case next to each other."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from hwbench.store.schema import CaseKey, Settings, is_disturbing
from hwbench.timing.sampling import Reading

# For each side, case and pass. Past this, another pass tells more than a longer one.
_MOST_SAMPLING_S = 0.2
# How long a pass goes on, in the hope that other work will leave the cores.
_PATIENCE_S = 2.5
_FEWEST_CALM_ROUNDS = 4
_WARM_UP_ROUNDS = 2
# After a switch of process, threads take this long to spread over the cores. A sample that is
# briefer, with its preparation, is repeated through that time and then taken several times.
WAKING_S = 0.004
_BRIEF_CALLS = 5

_chance = random.Random()


class Sample(NamedTuple):
    reading: Reading
    # The share of its time in which its threads had no core, where the system keeps count.
    cpu_wait_pct: float | None


Side = TypeVar("Side")
# It is given the number of calls to take the middle one of.
Sampler = Callable[[int], Sample]


def rounds_of(
    samplers: Mapping[CaseKey, Mapping[Side, Sampler]], settings: Settings
) -> list[dict[tuple[CaseKey, Side], Sample]]:
    """A round in which other work took a core is left out, unless nearly all are like that.

    Pairing does not cancel such a wait, because it falls on one sample and not on the next.
    """
    if not samplers:
        return []
    endless = _endless_rounds(samplers, _warmed_up(samplers))
    wanted_s = 2 * len(samplers) * min(settings.sample_s, _MOST_SAMPLING_S)
    every: list[dict[tuple[CaseKey, Side], Sample]] = []
    calm, every_s, calm_s = every.copy(), 0.0, 0.0

    def are_enough(rounds: int, seconds: float, least_s: float) -> bool:
        is_long_enough = rounds >= settings.min_samples and seconds >= least_s
        return is_long_enough or rounds >= settings.max_samples

    patience_s = max(_PATIENCE_S, 1.5 * wanted_s) if wanted_s else 0.0
    while not (
        are_enough(len(calm), calm_s, wanted_s) or are_enough(len(every), every_s, patience_s)
    ):
        began = time.monotonic()
        every.append(taken := next(endless))
        seconds = time.monotonic() - began
        every_s += seconds
        if not any(is_disturbing(sample.cpu_wait_pct) for sample in taken.values()):
            calm.append(taken)
            calm_s += seconds
    return calm if len(calm) >= _FEWEST_CALM_ROUNDS else every


def _warmed_up(samplers: Mapping[CaseKey, Mapping[Side, Sampler]]) -> dict[CaseKey, int]:
    """The number of calls in each case's samples, which is the same for both sides."""
    calls = {}
    for key, sides in [*samplers.items()] * _WARM_UP_ROUNDS:
        began = time.monotonic()
        for sampler in sides.values():
            sampler(1)
        calls[key] = _BRIEF_CALLS if time.monotonic() - began < WAKING_S * len(sides) else 1
    return calls


def _endless_rounds(
    samplers: Mapping[CaseKey, Mapping[Side, Sampler]], calls: Mapping[CaseKey, int]
) -> Iterator[dict[tuple[CaseKey, Side], Sample]]:
    """A side that goes first in one round goes second in the next."""
    while True:
        orders = {key: _chance.sample([*sides], len(sides)) for key, sides in samplers.items()}
        for direction in (1, -1):
            yield {
                (key, side): samplers[key][side](calls[key])
                for key in _chance.sample([*samplers], len(samplers))
                for side in orders[key][::direction]
            }
