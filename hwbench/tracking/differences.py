"""Measure how far each result moved between the sides of one device, with its interval."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from hwbench.grouping import grouped
from hwbench.tracking import drift, gate, paired
from hwbench.tracking.drift import Difference
from hwbench.tracking.gate import Shift, Variance
from hwbench.tracking.observations import Observation, Observed, tolerance_of
from hwbench.tracking.paired import Ratios
from hwbench.tracking.samples import Timing, depends_on_a_clock


class Result(NamedTuple):
    """One metric of one case, in the runs of each side, oldest first."""

    case: Observed
    metric: str
    threshold_pct: float
    base: list[Observation]
    new: list[Observation]


class Moved(NamedTuple):
    before: float
    after: float
    shift: Shift
    control: str | None = None
    control_shift: float = 0.0
    # The control vouches that the machine, and not the code, made the time longer.
    is_excused: bool = False
    # It rests on samples from half of the threads, as other work took the cores.
    is_halved: bool = False
    # Of two runs that were sampled in turn.
    ratios: Ratios | None = None


class _Measure(NamedTuple):
    """One way to take a result's difference."""

    result: int
    is_halved: bool
    is_a_ratio: bool


def moved_of(results: Sequence[Result], devices: int, *, on_one_platform: bool) -> list[Moved]:
    """All of a comparison's `devices` share one chance of a false alarm."""
    ratios = [paired.pass_ratios(own.base[-1].rounds, own.new[-1].rounds) for own in results]
    in_turn = devices * sum(own.case.gates for own, r in zip(results, ratios, strict=True) if r)
    noisy = {at: own for at, own in enumerate(results) if not ratios[at] and _is_noisy(own)}
    shifts = _shifts(noisy, devices)

    def moved(at: int, result: Result) -> Moved:
        if own := ratios[at]:
            return _in_turn(result, own, in_turn)
        return _apart(result, at, shifts, on_one_platform) if at in noisy else _exact(result)

    return [moved(*pair) for pair in enumerate(results)]


def _is_noisy(result: Result) -> bool:
    values = {own.value for own in result.base + result.new}
    # A drift that a tolerance assumes only applies once the result has moved at all.
    has_repeated = tolerance_of(result.metric).drift > 0 and len(values) == 1
    is_finite = all(map(math.isfinite, values))
    return bool(result.new[-1].level.drift) and is_finite and not has_repeated


def _exact(result: Result) -> Moved:
    """What repeats exactly, or is not finite, is judged by each side's worst."""
    old, now = (max(side, key=lambda own: own.level.log) for side in (result.base, result.new))
    size = now.level.log - old.level.log
    return Moved(old.value, now.value, Shift(size, size, size))


def _in_turn(result: Result, ratios: Ratios, tests: int) -> Moved:
    sign = -1 if result.new[-1].higher_is_better else 1
    shift, whole = (paired.shift_of([sign * r for r in own], tests) for own in ratios[:2])
    # Code that crowds the cores by itself has no calm round, and may be well on fewer threads.
    verdicts = [own.direction(result.threshold_pct) == "worse" for own in (shift, whole)]
    is_halved = not ratios.saw_all_threads
    if verdicts == [False, True]:
        shift, is_halved = whole, False
    # Two medians of a machine whose speed swings need not stand in the ratio that was measured.
    before = result.base[-1].value
    after = before * math.exp(sign * shift.size)
    return Moved(before, after, shift, is_halved=is_halved, ratios=ratios)


def _timings(side: list[Observation], *, is_halved: bool) -> list[Timing]:
    """Calm runs tell more than the others would add."""
    found = [own.on_half if is_halved else own.timing for own in side]
    return [own for own in found if own and own.is_calm] or list(filter(None, found))


def _shifts(results: dict[int, Result], devices: int) -> dict[_Measure, Shift]:
    found: dict[_Measure, Difference] = {}
    for is_halved in (False, True):
        controls = {}
        for at, result in results.items():
            olds, news = (_timings(side, is_halved=is_halved) for side in (result.base, result.new))
            if olds and news:
                bare = drift.between([own.level for own in olds], [own.level for own in news])
                found[_Measure(at, is_halved, False)] = bare
                if both := drift.like_controls(olds, news):
                    controls[at] = both
        upheaval = median([abs(drift.control_shift(*own)) for own in controls.values()] or [0])
        for at, both in controls.items():
            found[_Measure(at, is_halved, True)] = drift.between_ratios(*both, upheaval)

    def family(measure: _Measure) -> tuple[object, ...]:
        result = results[measure.result]
        is_calm = all(side[-1].timing.is_calm for side in (result.base, result.new))
        return result.metric, found[measure].assumed, measure[1:], measure.is_halved or is_calm

    def kind_of(result: Result) -> tuple[str, bool]:
        return result.metric, bool(result.new[-1].controlled)

    kinds, shifts = Counter(map(kind_of, results.values())), dict[_Measure, Shift]()
    for own in grouped(found, family).values():
        first, differences = results[own[0].result], [found[measure] for measure in own]
        tests = devices * max(kinds[kind_of(results[measure.result])] for measure in own)
        if depends_on_a_clock(first.new[-1].unit):
            every = drift.shifts_of(differences, tests, bare=not own[0].is_a_ratio)
        else:
            every = [
                drift.shift_of(d, Variance(d.assumed**2 * d.share), 0, tests) for d in differences
            ]
        shifts.update(zip(own, every, strict=True))
    return shifts


def _apart(result: Result, at: int, shifts: dict[_Measure, Shift], on_one_platform: bool) -> Moved:
    """A slowdown counts on any number of threads. Else all do, where both sides had them."""
    before, after = (median(own.value for own in side) for side in (result.base, result.new))
    limit = math.log1p(result.threshold_pct / 100)

    def on(*, is_halved: bool) -> Moved:
        olds, news = (_timings(side, is_halved=is_halved) for side in (result.base, result.new))
        bare = Moved(before, after, shifts[_Measure(at, is_halved, False)], is_halved=is_halved)
        if not (controls := drift.like_controls(olds, news)):
            return bare
        ratio, moved = shifts[_Measure(at, is_halved, True)], drift.control_shift(*controls)
        found = bare._replace(control=controls[1][-1].name, control_shift=moved)
        if not on_one_platform and moved < 0:
            # An upgrade may have made the control faster, and left the case as it was.
            ratio = Shift(*(end + moved for end in ratio))
        if not (on_one_platform and all(own.may_excuse for side in controls for own in side)):
            return found._replace(shift=gate.narrowed(bare.shift, ratio, result.threshold_pct))
        if moved > gate.MOST_EXPLAINED and ratio.direction(result.threshold_pct) != "worse":
            # Nothing says that a machine which is this much slower is the whole cause.
            return found._replace(shift=bare.shift._replace(low=min(ratio.low, 0.0)))
        return found._replace(shift=ratio, is_excused=min(moved, bare.shift.size) > limit)

    whole = on(is_halved=False)
    if _Measure(at, True, False) not in shifts:
        return whole
    half = on(is_halved=True)
    is_calm = all(any(own.is_calm for own in side) for side in (result.base, result.new))
    on_all, on_half = (own.shift.direction(result.threshold_pct) for own in (whole, half))
    # Where threads happen to land moves a time too, so all of them alone need a clearer case.
    if on_all == "worse" and (whole.shift.low > limit / 2 or half.shift.size > limit):
        return whole
    if on_half == "worse" or not is_calm:
        return half._replace(after=before * math.exp(shifts[_Measure(at, True, False)].size))
    if on_all in ("worse", "inconclusive"):
        return whole._replace(shift=gate.drawn_towards(whole.shift, half.shift))
    return whole
