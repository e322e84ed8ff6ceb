"""Take one pass's samples of a group, with the two sides of each case next to each other."""

import random
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import NamedTuple, TypeVar

from hwbench.store.schema import CaseKey, Settings, is_disturbing
from hwbench.timing.sampling import Reading
from hwbench.tracking.samples import FEWEST_CALM_ROUNDS

# For each side, case and pass. Past this, another pass tells more than a longer one.
_MOST_SAMPLING_S = 0.2
_WARM_UP_ROUNDS = 2
# After a switch of process, threads take this long to spread over the cores. A sample that is
# briefer, with its preparation, is repeated through that time and then taken several times.
WAKING_S = 0.004
_BRIEF_CALLS = 5

_chance = random.Random()


class Taken(NamedTuple):
    """One side's readings of a case, in the order of the rounds."""

    readings: list[Reading]
    on_half: list[Reading]


Side = TypeVar("Side")
# It is given the number of calls to take the middle one of, and whether on half of the threads.
Sampler = Callable[[int, bool], Reading]


def rounds_of(
    samplers: Mapping[CaseKey, Mapping[Side, Sampler]], settings: Settings, *, can_halve: bool
) -> dict[tuple[CaseKey, Side], Taken]:
    """Sample every case, and again on half of the threads each one that has too few calm rounds.

    Pairing does not cancel a wait for a core, because it falls on one sample and not on the next.
    """
    taken = _in_turn(samplers, settings, on_half=False)

    def calm_rounds(key: CaseKey) -> int:
        rounds = zip(*(taken[key, side] for side in samplers[key]), strict=True)
        return sum(not any(is_disturbing(own.cpu_wait_pct) for own in both) for both in rounds)

    disturbed = {
        key: sides
        for key, sides in samplers.items()
        if can_halve and len(sides) > 1 and calm_rounds(key) < FEWEST_CALM_ROUNDS
    }
    again = _in_turn(disturbed, settings, on_half=True)
    return {own: Taken(readings, again.get(own, [])) for own, readings in taken.items()}


def _in_turn(
    samplers: Mapping[CaseKey, Mapping[Side, Sampler]], settings: Settings, *, on_half: bool
) -> dict[tuple[CaseKey, Side], list[Reading]]:
    """A side that goes first in one round goes second in the next."""
    taken = {(key, side): list[Reading]() for key in samplers for side in samplers[key]}
    calls = _warmed_up(samplers, on_half=on_half)
    end = time.monotonic() + 2 * len(samplers) * min(settings.sample_s, _MOST_SAMPLING_S)
    for done in count(2, 2):
        orders = {key: _chance.sample([*sides], len(sides)) for key, sides in samplers.items()}
        for direction in (1, -1):
            for key in _chance.sample([*samplers], len(samplers)):
                for side in orders[key][::direction]:
                    taken[key, side].append(samplers[key][side](calls[key], on_half))
        is_long_enough = done >= settings.min_samples and time.monotonic() >= end
        if is_long_enough or done >= settings.max_samples:
            break
    return taken


def _warmed_up(
    samplers: Mapping[CaseKey, Mapping[Side, Sampler]], *, on_half: bool
) -> dict[CaseKey, int]:
    """The number of calls in each case's samples, which is the same for both sides."""
    calls = {}
    for key, sides in [*samplers.items()] * _WARM_UP_ROUNDS:
        began = time.monotonic()
        for sampler in sides.values():
            sampler(1, on_half)
        calls[key] = _BRIEF_CALLS if time.monotonic() - began < WAKING_S * len(sides) else 1
    return calls
