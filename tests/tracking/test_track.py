import math
import random
import sys
import weakref
from dataclasses import replace

import pytest

from hwbench.store.schema import Metric
from hwbench.tracking.history import histories
from hwbench.tracking.series import gather
from tests.tracking.made_up import (
    bare,
    failed,
    measuring,
    night,
    strict_json,
    timed,
    trained,
    write,
)

KernelCPD = pytest.importorskip("ruptures").KernelCPD


def nights(records, **options):
    return [night(day, record, **options) for day, record in enumerate(records)]


def points(runs):
    return [(p.index, p.standing) for history in histories(gather(runs)) for p in history.points]


def noisy(slowdowns, seed=0):
    noise = random.Random(seed)
    return nights(timed(slowdown, noise=noise) for slowdown in slowdowns)


@pytest.mark.parametrize(
    ("slowdowns", "wanted"),
    [
        ([1], []),
        ([1] * 40, []),
        ([1, 1.3], [(1, "new")]),
        ([1] * 20 + [1.1], [(20, "new")]),
        ([1] * 20 + [1.1] * 8, [(20, "new")]),
        ([1] * 20 + [3] * 60, [(20, "new")]),
        ([1] * 20 + [0.8] * 3, [(20, "improved")]),
        ([1] * 20 + [2, 1], []),
        ([1] * 20 + [1.2] * 3 + [1], [(20, "recovered"), (23, "improved")]),
        ([1] * 10 + [1.2] * 10 + [1.4], [(10, "new"), (20, "new")]),
        ([1] * 20 + [1.03] * 20, []),
        ([1] * 20 + [1.04] * 20 + [1.08] * 5, [(40, "new")]),
        ([1] * 400 + [1.2] * 410 + [1.5] * 20, [(400, "new"), (810, "new")]),
    ],
)
def test_change_points_and_how_they_stand(slowdowns, wanted):
    assert points(noisy(slowdowns)) == wanted


def test_one_lucky_night_does_not_become_the_baseline():
    rates = [4450, 4600, 4500, 9100, 4480]
    runs = nights(measuring(rate, "ops/s", "higher", "speed") for rate in rates)
    assert points(runs) == []
    assert points([*runs, night(5, measuring(3000, "ops/s", "higher", "speed"))]) == [(5, "new")]


def test_a_steady_machine_soon_outweighs_the_noise_that_is_assumed():
    assert points(nights(map(bare, [990, 985, 996, 991, 988, 1100]))) == [(5, "new")]


def test_the_threshold_reflects_the_noise_of_the_series():
    def history(spread):
        noise = random.Random(0)
        return nights(bare(ms) for ms in [*(noise.gauss(10, spread) for _ in range(60)), 11.5])

    assert (points(history(0.05)), points(history(1.5))) == ([(60, "new")], [(60, "unsettled")])


def test_units_are_normalised_and_another_kind_starts_anew():
    steady = [bare(990, "ns")] * 30
    (point,) = [p for h in histories(gather(nights([*steady, bare(1.1, "us")]))) for p in h.points]
    assert (point.standing, point.change.percent) == ("new", pytest.approx(11.11, abs=0.01))
    found = histories(gather(nights([*steady, bare(1.1, "GB")])))
    assert [(h.result.unit, h.points) for h in found if h.restarted] == [("B", [])]


@pytest.mark.parametrize("record", [timed, lambda slowdown: bare(10 * slowdown**3)])
def test_a_slow_new_host_on_the_same_commit_is_no_sure_regression(record):
    past, slow = nights([record(1)] * 10, commit="same"), record(1.5)
    new_host = [night(day, slow, card="new", commit="same") for day in (10, 11, 12)]
    assert points([*past, *new_host]) == [(10, "unsettled")]
    # The old host is slow now too, or the libraries have changed.
    assert points([*past, *new_host, night(13, slow, commit="same")]) == [(10, "new")]
    assert points([*past, night(10, slow, card="new", commit="same", torch="3")]) == [(10, "new")]
    assert points([*past, night(10, failed(), card="new", commit="same")]) == [(10, "new")]


def test_history_follows_the_hardware_and_not_the_host():
    past = noisy([1] * 10)
    assert points([*past, night(10, timed(1.5), card="renamed")]) == [(10, "new")]
    assert points([*past, night(10, timed(1.5), device="Another GPU")]) == []


def test_a_new_method_ends_a_series_and_its_alarm():
    anew = [timed(3, method_version=2)] * 3
    assert points(nights([timed()] * 9 + [timed(2), *anew])) == [(9, "old")]


def test_a_retired_device_raises_no_alarm():
    runs = [*noisy([1] * 9 + [2]), night(30, timed(), device="Another GPU")]
    assert points(runs) == [(9, "old")]


def test_a_small_step_shows_as_runs_add_up():
    noise = random.Random(3)
    runs = nights(bare(ms * math.exp(noise.gauss(0, 0.07))) for ms in [10] * 80 + [10.8] * 50)
    standings = [{standing for _, standing in points(runs[:count])} for count in (88, 130)]
    assert ["new" in own for own in standings] == [False, True]


def test_failures_errors_and_nans_alarm_and_peers_do_not():
    assert points(nights([timed(), timed(), failed()])) == [(2, "new")]
    assert points(nights([timed(), failed(), timed()])) == [(1, "recovered"), (2, "improved")]
    assert points(nights([timed(peer=True), failed(peer=True)])) == [(1, "peer")]
    assert points(nights(map(measuring, [1e-3] * 5 + [2e-3]))) == [(5, "new")]
    found = histories(gather(nights([trained(1.0)] * 5 + [trained(math.nan, "non-finite")])))
    assert {h.metric for h in found if h.points} == {"final_loss", "nonfinite", "outcome"}


def test_a_slower_machine_is_named_and_raises_no_alarm():
    assert points(nights([timed()] * 10 + [timed(1, 1.6)] * 2)) == [(10, "control")]
    assert points(nights([timed()] * 10 + [timed(1, 4)] * 2)) == [(10, "unsettled")]


def test_a_fleets_night_counts_once_by_its_middle_card():
    runs = [
        night(day, timed(slowdown * (2 if card == 9 else 1)), card=str(card))
        for day, slowdown in enumerate([1] * 5 + [1.2])
        for card in range(10)
    ]
    assert points(runs) == [(5, "new")]


def test_order_and_copies_do_not_matter():
    runs = noisy([1] * 10 + [1.2] * 2)
    unfinished = replace(runs[-1], records={})
    assert points([*reversed(runs), *runs, unfinished]) == [(10, "new")]


def test_memory_and_search_do_not_grow_with_the_history(monkeypatch):
    alive, searched, fit = [], [], KernelCPD.fit
    monkeypatch.setattr(
        KernelCPD,
        "fit",
        lambda self, signal: searched.append(len(signal)) or fit(self, signal),
    )

    def runs():
        for day in range(1500):
            run = night(day, bare(10 + day % 3 / 10))
            alive.append(weakref.ref(run))
            assert day < 2 or alive[-3]() is None
            yield run

    assert points(runs()) == []
    assert max(searched) < 500
    assert 1500 <= sum(searched) < 2000


@pytest.fixture
def history(tmp_path):
    runs = [*noisy([1] * 6), night(6, timed(1.3), torch="2.14.0")]
    return write(tmp_path / "history", *runs).parent


def test_the_report_names_the_commits_and_packages_on_either_side(cli, history):
    for format in ("table", "markdown"):
        finished = cli("track", history, "--format", format)
        assert finished.returncode == 1
        assert "commit0005 -> commit0006" in finished.stdout
        assert "torch 2.13.0 -> 2.14.0" in finished.stdout
    (change,) = strict_json(cli("track", history, "--format", "json").stdout)["changes"]
    assert change["last_before"]["commit"]["id"] == "commit0005"
    assert change["first_after"]["packages"] == {"torch": "2.14.0"}
    assert cli("track", history, "--threshold", 50).returncode == 0


def test_an_acknowledgement_holds_and_does_not_cover_the_next_regression(cli, history):
    (change,) = strict_json(cli("track", history, "--format", "json").stdout)["changes"]
    refused = cli("track", history, "--acknowledge", "nonsense")
    assert (refused.returncode, change["id"] in refused.stderr) == (2, True)
    accepting = "--acknowledge", change["id"].upper(), "--reason", "safer rounding"
    assert cli("track", history, *accepting).returncode == 0

    write(history, night(7, timed(1.3)))
    later = cli("track", history)
    assert (later.returncode, "safer rounding" in later.stdout) == (0, True)
    write(history, night(8, timed(1.6)))
    assert cli("track", history).returncode == 1
    assert cli("track", history, "--acknowledge", "all").returncode == 0
    assert len(strict_json((history / "acknowledged.json").read_text())["acknowledged"]) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "ackno', "not valid JSON"),
        ('{"version": 2}', "Upgrade hwbench"),
        ("[]", "not a file of acknowledgements"),
        ('{"version": 1, "acknowledged": [{"id": "a"}]}', "through"),
    ],
)
def test_spoilt_acknowledgements_are_never_overwritten(cli, history, content, message):
    (history / "acknowledged.json").write_text(content)
    finished = cli("track", history, "--acknowledge", "all")
    assert (finished.returncode, message in finished.stderr) == (2, True)
    assert (history / "acknowledged.json").read_text() == content


@pytest.mark.filterwarnings("default")
def test_bad_files_are_named_and_the_others_still_load(cli, history):
    text = write(history.parent, night(3, timed(), card="x")).read_text()
    (history / "torn.jsonl").write_text(text[:100])
    (history / "half.jsonl").write_text(text[:-100])
    (history / "foreign.jsonl").write_text('{"benchmarks": []}\n')
    (history / "newer.jsonl").write_text(text.replace('"format_version":1', '"format_version":2'))
    (history / "timeless.jsonl").write_text(text.replace("2026-01-04", "soon").replace("-x", "-y"))
    finished = cli("track", history)
    assert (finished.returncode, "1 result got slower" in finished.stdout) == (1, True)
    for message in ("torn.jsonl", "cut short", "foreign.jsonl", "Upgrade hwbench", "not a time"):
        assert message in finished.stderr


def test_an_empty_history_is_bad_input(cli, tmp_path):
    assert "holds no run file" in cli("track", tmp_path).stderr
    assert cli("track", "nowhere").returncode == 2


def test_without_ruptures_the_error_says_how_to_get_it(cli, history, monkeypatch):
    monkeypatch.setitem(sys.modules, "ruptures", None)
    finished = cli("track", history)
    assert (finished.returncode, "pip install ruptures" in finished.stderr) == (2, True)


@pytest.mark.parametrize(
    "odd_run",
    [
        night(12, bare(10, name="step")),
        night(40_000, timed(), device="A machine with a wrong clock"),
        night(
            12,
            replace(timed(), metrics=timed().metrics | {"cpu_wait_pct": Metric(40, "%", "lower")}),
        ),
    ],
    ids=["without a control", "from the future", "disturbed"],
)
def test_one_odd_run_does_not_silence_a_regression(odd_run):
    assert points([*nights([timed()] * 8 + [timed(1.2)] * 4), odd_run]) == [(8, "new")]


def test_a_loss_that_has_always_repeated_keeps_its_allowance():
    assert points(nights([trained(1.0)] * 6 + [trained(1.022)])) == []
    assert points(nights([trained(1.0)] * 6 + [trained(1.1)])) == [(6, "new")]
