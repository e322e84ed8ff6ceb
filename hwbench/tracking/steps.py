"""Find where a series of levels moves to a new one, and stays there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from hwbench.errors import InputError
from hwbench.tracking import gate
from hwbench.tracking.gate import Shift, Variance
from hwbench.tracking.observations import is_rounding
from hwbench.tracking.series import Floats

# The search is quadratic in a quiet stretch, so a long series is searched in windows.
_WINDOW, _OVERLAP = 400, 40
# Noise is taken from this many runs on either side of a step.
_NEIGHBOURS = 60
# The largest tenth of the differences are cut down to the next, and at least the two that one
# spike makes. That leaves this share of a normal variance.
_CLIPPED_SHARE, _VARIANCE_LEFT = 0.1, 0.83
# Degrees of freedom, for noise that is judged from the series alone.
_FEWEST_TO_GO_BY = 3
# Keeps the search's sums within floating point, beside a step to or from NaN.
_LEAST_DEVIATION = 1e-3
# How much more a median varies than a mean.
_MEDIAN_VARIANCE = 1.5


@dataclass(frozen=True)
class StepChange:
    before: slice
    after: slice
    # Where the new level starts, against the old one.
    shift: Shift
    worse: bool
    # It adds up smaller steps, so `before` ends earlier than `after` begins.
    gradual: bool
    control_shift: float
    # Whether a later level is surely lower, and back within the threshold of the old one.
    undone: bool
    # Before and after.
    levels: tuple[float, float]


@dataclass(frozen=True)
class StepFinder:
    # The deviation between runs that is assumed until the series shows its own.
    drift: float
    threshold_pct: float
    # The number of noisy series that are searched.
    tests: int
    discrete: bool = False
    # As a training loss does, which says nothing of how far a harmless change moves it.
    repeats_exactly: bool = False
    # For an error, one unit in the result's last place.
    ulp: float = 0.0
    # The share of the control's change that counts as a deviation.
    mismatch: float = gate.CONTROL_MISMATCH

    def find(
        self, levels: Floats, variances: Floats, controls: Floats
    ) -> tuple[list[StepChange], StepChange | None]:
        """Find the steps; and in a series with noise, the newest run against the level in force."""
        if len(levels) < 2 or levels.min() == levels.max():
            return [], None
        assumed = self.drift**2 + _median(variances)
        exact = self.discrete or not _noise(np.diff(levels), assumed).value
        smooth = levels if exact else _without_spikes(levels)
        found = np.flatnonzero(np.diff(levels)) + 1 if exact else _search(levels, smooth)
        edges = [0, *map(int, found), len(levels)]

        def level(part: slice) -> float:
            return _median(smooth[part])

        def shift_between(before: slice, after: slice) -> tuple[Shift, float]:
            size = level(after) - level(before)
            if exact:
                return Shift(size, size, size), 0.0
            near = levels[before][-_NEIGHBOURS:], levels[after][:_NEIGHBOURS]
            moved = _median(controls[after]) - _median(controls[before])
            mismatch = Variance((self.mismatch * moved) ** 2)
            shifts, noises = [], list(_estimates_of_noise(near, assumed))
            if self.repeats_exactly and all(part.min() == part.max() for part in near):
                noises = [gate.moderated(assumed, 0.0, 0)]
            for noise in noises:
                spread = sum(_variance_of(variances[part], noise) for part in (before, after))
                parts = Variance(spread, noise.freedom), mismatch
                shifts.append(gate.shift_with_interval(size, parts, self.tests))
            return min(shifts, key=lambda shift: shift.high), moved

        def is_noise(*parts: slice) -> bool:
            before, after = (math.exp(min(level(part), 0)) for part in parts)
            return is_rounding(before, after, self.ulp)

        steps = []
        first, *others = (slice(*ends) for ends in pairwise(edges))
        # The level after the last step that was reported, and the one in force.
        anchor = current = first
        for part in others:
            for before in (current, anchor)[: 1 + (anchor != current)]:
                shift, moved = shift_between(before, part)
                direction = shift.direction(self.threshold_pct)
                if direction in ("worse", "better") and not is_noise(before, part):
                    left = level(others[-1]) - level(before)
                    is_back = left <= gate.limit_of(self.threshold_pct)
                    undone = is_back and shift_between(part, others[-1])[0].high < 0
                    worse, gradual = direction == "worse", before != current
                    undone, both = worse and undone, (level(before), level(part))
                    steps.append(
                        StepChange(before, part, shift, worse, gradual, moved, undone, both)
                    )
                    anchor = current = part
                    break
            else:
                shift, _ = shift_between(current, part)
                if shift.low <= 0 <= shift.high:
                    joined = slice(current.start, part.stop)
                    anchor, current = joined if anchor == current else anchor, joined
                else:
                    current = part
        last = slice(len(levels) - 1, len(levels))
        if exact or anchor == last:
            return steps, None
        before = slice(anchor.start, min(anchor.stop, last.start))
        shift, moved = shift_between(before, last)
        both = level(before), level(last)
        return steps, StepChange(before, last, shift, True, False, moved, False, both)


def _median(values: Floats) -> float:
    """On short series, NumPy's own spends ten times as long on its options."""
    ordered, count = np.sort(values), len(values)
    return (float(ordered[count // 2]) + float(ordered[(count - 1) // 2])) / 2


def _without_spikes(levels: Floats) -> Floats:
    """The median of each three. The newest run stays as it is: it may be the start of a step."""
    smooth = levels.copy()
    smooth[1:-1] = np.sort([levels[:-2], levels[1:-1], levels[2:]], axis=0)[1]
    return smooth


def _noise(differences: Floats, assumed: float) -> Variance:
    """From differences between neighbours, in which a step or a spike is only an outlier."""
    sizes, count = np.sort(np.abs(differences)), len(differences)
    clipped = max(2, int(_CLIPPED_SHARE * count))
    if count <= clipped + 1:
        return gate.moderated(assumed, 0.0, 0)
    squares = np.minimum(sizes, sizes[-1 - clipped]) ** 2
    # Neighbouring differences share a run, and the clipped ones tell little.
    freedom = (count - clipped) * 2 / 3
    return gate.moderated(assumed, freedom * float(squares.mean()) / 2 / _VARIANCE_LEFT, freedom)


def _estimates_of_noise(stretches: Sequence[Floats], assumed: float) -> Iterator[Variance]:
    """The robust one, and the plain one: a steady machine need not outgrow what we assume."""
    yield _noise(np.concatenate([np.diff(part) for part in stretches]), assumed)
    freedom = sum(len(part) - 1 for part in stretches)
    if freedom >= _FEWEST_TO_GO_BY:
        yield Variance(sum(float(part.var()) * len(part) for part in stretches) / freedom, freedom)


def _variance_of(variances: Floats, noise: Variance) -> float:
    """Of a stretch's level. A run whose own samples were far apart counts for less."""
    per_run = max(noise.value, _median(variances))
    return per_run / len(variances) * (_MEDIAN_VARIANCE if len(variances) > 2 else 1)


def _search(levels: Floats, smooth: Floats) -> Iterator[int]:
    """The starts of stretches with different means. Each window reports its own middle."""
    try:
        from ruptures import KernelCPD
    except ImportError:
        raise InputError(
            "finding change points needs ruptures, which is only installed with hwbench before "
            "Python 3.14: pip install ruptures, or use Python 3.13"
        ) from None
    for start in range(0, len(levels), _WINDOW):
        window = slice(max(0, start - _OVERLAP), start + _WINDOW + _OVERLAP)
        # The search only proposes, so it assumes no more noise than the series shows.
        deviation = math.sqrt(_noise(np.diff(levels[window]), assumed=0.0).value)
        signal = (smooth[window] - _median(smooth[window])) / max(deviation, _LEAST_DEVIATION)
        search = KernelCPD(kernel="linear", min_size=1).fit(signal)
        for end in search.predict(pen=2 * math.log(len(signal)))[:-1]:
            if start <= window.start + end < start + _WINDOW:
                yield window.start + end
