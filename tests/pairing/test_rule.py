"""How two runs that were sampled in turn are judged, and which rounds a pass keeps."""

import math
import random
from collections import Counter
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from hwbench.running.pairing import rounds
from hwbench.store.schema import Metric, Settings
from hwbench.timing.sampling import Reading
from hwbench.tracking import paired
from hwbench.tracking.comparison import compare
from tests.pairing.made_up import noisy, pair, sampled
from tests.tracking.made_up import night, write


def stopped(percent, deviation, chance, tests, threshold=3):
    ratios = [chance.gauss(math.log1p(percent / 100), deviation) for _ in range(paired.LOOKS[-1])]
    for look in paired.LOOKS:
        shift = paired.shift_of(ratios[:look], tests)
        if paired.is_settled(shift, math.log1p(threshold / 100)):
            break
    return shift.direction(threshold)


@pytest.mark.parametrize(
    ("percent", "threshold", "verdict", "least", "most"),
    [
        # Without a threshold only the interval guards against the nine looks.
        (0, 0, "worse", 0, 0.025),
        (0, 0, "better", 0, 0.025),
        (3, 3, "no worse", 0.05, 0.13),
        (5, 3, "worse", 0.97, 1),
        (0, 3, "no worse", 0.97, 1),
    ],
)
def test_stopping_early_keeps_the_error_rates(percent, threshold, verdict, least, most):
    chance = random.Random(0)
    found = Counter(stopped(percent, 0.03, chance, 1, threshold) for _ in range(500))
    assert least <= found[verdict] / 500 <= most


def test_the_interval_is_scipys_for_a_trimmed_mean():
    values = noisy(1, 16, random.Random(1), 0.3)
    shift = paired.shift_of(values, tests=1)
    winsorised = stats.mstats.winsorize(np.array(values), 0.125)
    error = winsorised.std(ddof=1) / (0.75 * math.sqrt(16))
    assert shift.size == pytest.approx(stats.trim_mean(values, 0.125))
    assert shift.high - shift.size == pytest.approx(stats.t.ppf(0.98, 11) * error)
    assert paired.shift_of(values, tests=20).high == shift.high
    assert paired.shift_of(values, tests=20).low < shift.low


def time_of(base, new, threshold=3, **plan):
    runs = pair([base], [new], **plan)
    comparison = compare(runs[:1], runs[1:], threshold)
    return comparison.changes[0], comparison


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "no slower"), (1.05, "slower"), (0.9, "faster")]
)
def test_a_machine_that_swings_between_passes_cancels(factor, verdict):
    machine = [10, 25, 8, 14, 40, 9]
    change, comparison = time_of(sampled(machine), sampled([factor * ms for ms in machine]))
    assert (change.verdict, comparison.unsettled) == (verdict, set())
    assert change.percent == pytest.approx(100 * (factor - 1))
    assert change.after == pytest.approx(factor * change.before)


def test_one_slow_process_in_eight_is_set_aside():
    new = noisy(10, 7, random.Random(0))
    assert time_of(sampled([10] * 8), sampled([*new, 14]))[0].verdict == "no slower"


def test_few_noisy_passes_are_inconclusive_and_ask_for_more():
    change, comparison = time_of(sampled([10] * 4), sampled([9.6, 11, 10.8, 10]))
    assert (change.verdict, comparison.unsettled) == ("inconclusive", {(change.case, "median_ms")})
    _, comparison = time_of(sampled([10] * 4, peer=True), sampled([9.6, 11, 10.8, 10], peer=True))
    assert (comparison.inconclusive, comparison.unsettled) == ([], set())


def test_a_rate_that_falls_is_slower():
    def with_rate(rates):
        own = sampled([10] * 4)
        samples = own.samples | {"speed": [rate for rate in rates for _ in range(4)]}
        return replace(own, metrics={"speed": Metric(rates[0], "GB/s", "higher")}, samples=samples)

    change, _ = time_of(with_rate([5.0] * 4), with_rate([4.0] * 4))
    assert (change.verdict, change.percent) == ("slower", pytest.approx(-20))
    assert change.after == pytest.approx(4e9)


def test_a_time_that_the_suite_leaves_free_is_not_judged_whatever_the_flag():
    free = {"kernel": {"median_ms": math.inf}}
    assert time_of(sampled([10]), sampled([20]), thresholds=free)[0].verdict == "not judged"


def test_runs_of_different_pairs_are_not_taken_for_one():
    base, _ = pair([sampled([10] * 6)], [], token="one")
    _, new = pair([], [sampled([10.5] * 6)], token="other")
    assert compare([base], [new], 3).changes[0].verdict == "inconclusive"


def test_compare_finds_the_partner_among_a_folders_runs(cli, tmp_path):
    base, new = pair([sampled([10] * 6)], [sampled([10.5] * 6)])
    write(tmp_path / "runs", base, night(9, sampled([30] * 6)))
    finished = cli("compare", "runs", write(tmp_path / "runs", new), "--threshold", 3)
    assert (finished.returncode, "+5.0%" in finished.stdout) == (1, True)


@pytest.fixture
def taken(clock, monkeypatch):
    """The rounds of two sides whose samples take 10 ms, with these waits for a core in turn."""
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=clock))

    def take(waits, seconds=0.01):
        waits, order = cycle(waits), []

        def sampler(side):
            def sample(calls):
                order.append((side, calls))
                clock.spend(seconds)
                return rounds.Sample(Reading(seconds), next(waits))

            return sample

        found = rounds.rounds_of({"case": {side: sampler(side) for side in "ab"}}, Settings())
        return [[sample.cpu_wait_pct for sample in own.values()] for own in found], order[4:]

    return take


def test_each_side_goes_first_as_often_as_the_other(taken):
    found, order = taken([None])
    firsts = [side for side, _ in order[::2]]
    assert 20 <= len(found) <= 21
    assert all(one != other for one, other in zip(firsts[::2], firsts[1::2], strict=False))


def test_rounds_in_which_other_work_took_a_core_are_taken_again(taken):
    found, _ = taken([0, 0, 0, 40, 30, 30])
    assert len(found) >= 20
    assert all(waits == [0, 0] for waits in found)


def test_a_neighbour_that_never_rests_is_sampled_through(taken, clock):
    assert len(taken([40])[0]) > 100
    assert clock.now < 3


def test_both_sides_repeat_a_brief_call(taken):
    assert {calls for _, calls in taken([0], seconds=1e-4)[1]} == {5}
    assert {calls for _, calls in taken([0])[1]} == {1}
