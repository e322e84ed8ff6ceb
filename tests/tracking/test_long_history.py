"""A long history goes through cached summaries, and must say what a short one says."""

import gzip
import os
import signal
from dataclasses import replace

import pytest

from hwbench import processes
from hwbench.errors import InputError
from hwbench.store import cache
from hwbench.store.runfile import append_records
from hwbench.store.schema import OUT_OF_BUDGET, PlannedCase
from hwbench.tracking import reading
from hwbench.tracking.history import histories
from tests.tracking.made_up import bare, failed, night, timed, trained, write

pytestmark = pytest.mark.history


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    runs = [
        night(day, timed(1 + (day > 5) / 2), bare(5 + day / 100, name="a\tb\n\udcff"), trained(1.0))
        for day in range(9)
    ]
    runs[3].add(failed())
    runs[4].add(replace(timed(), status="skipped", reason=OUT_OF_BUDGET))
    runs[5].header.plan.cases.append(PlannedCase("kernel", 1, {"size": 1.0}))
    runs += [night(2, trained(float("nan"), "non-finite"), card="1"), night(9)]
    runs += [night(1, bare(7), card="paired"), night(1, bare(7), card="undated")]
    runs[-2].header = replace(runs[-2].header, pair="p")
    runs[-1].header = replace(runs[-1].header, started="once")
    last = write(tmp_path / "runs", *runs)
    whole = last.with_name("night-8-CPU-0.jsonl").read_text()
    last.with_name("copy.jsonl").write_text(whole[:-20])
    last.with_name("foreign.jsonl").write_text("{}")
    return last.parent


@pytest.fixture
def summarised(monkeypatch):
    """The names of the files that this process has summarised."""
    names, summarise = [], reading._summarise

    def noting(content, path, key):
        names.append(path.name)
        return summarise(content, path, key)

    monkeypatch.setattr(reading, "_summarise", noting)
    return names


def read(folder, *, as_long, count=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "LONG_BYTES", 0 if as_long else 1 << 40)
        return reading.read_history([folder], count, warns=False)


def facts(folder, **how):
    gathered, newest, stored = read(folder, **how)
    series = [
        (h.id, h.runs, h.newest, h.points, h.values.tolist(), h.levels.tolist(), [*h.variances])
        for h in histories(gathered)
    ]
    # As text, in which NaN equals NaN.
    return repr((series, list(newest), stored.gaps(stored.shortfalls)))


def is_as_a_short_one(folder, **how):
    return facts(folder, as_long=True, **how) == facts(folder, as_long=False)


def entries(folder):
    return sorted((folder.parent / "cache").rglob("*.gz"))


def test_a_further_night_reads_only_that_night(folder, summarised):
    assert is_as_a_short_one(folder)
    assert len(summarised) == len(list(folder.iterdir()))
    summarised.clear()
    new = write(folder, night(10, timed(3.0)))
    assert is_as_a_short_one(folder)
    assert sorted(summarised) == ["foreign.jsonl", new.name]
    assert all(path.suffix == ".jsonl" for path in folder.iterdir())


def test_a_file_that_changes_in_any_way_is_read_anew(folder):
    seen, path = {facts(folder, as_long=True)}, folder / "night-7-CPU-0.jsonl"

    def edit_keeping_size_and_date():
        before = path.stat()
        path.write_text(path.read_text().replace("5.07", "9.07"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    for change in (
        edit_keeping_size_and_date,
        lambda: append_records(path, [failed()]),
        lambda: (folder / "night-4-CPU-0.jsonl").rename(folder / "moved.jsonl"),
        path.unlink,
    ):
        change()
        now = facts(folder, as_long=True)
        assert now == facts(folder, as_long=False)
        assert now not in seen
        seen.add(now)


def test_damaged_or_misplaced_entries_are_not_used(folder):
    read(folder, as_long=True)
    cut, flipped, empty, foreign, swapped, other, *_ = entries(folder)
    cut.write_bytes(cut.read_bytes()[:-5])
    flipped.write_bytes((whole := flipped.read_bytes())[:99] + bytes([whole[99] ^ 1]) + whole[100:])
    empty.write_bytes(b"")
    foreign.write_bytes(gzip.compress(b"hello"))
    swapped.write_bytes(other.read_bytes())
    assert is_as_a_short_one(folder)


def test_another_hwbench_does_not_use_the_entries(folder, summarised, monkeypatch, tmp_path):
    source = tmp_path / "hwbench" / "tracking" / "samples.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(reading, "__file__", str(source.with_name("reading.py")))
    for text in ("one", "two"):
        source.write_text(text)
        read(folder, as_long=True)
    assert summarised.count("night-0-CPU-0.jsonl") == 2


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    (folder.parent / "cache").write_text("a file")
    assert is_as_a_short_one(folder)


def test_the_cache_keeps_what_was_used_last_within_its_limit(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_MIB", 1)
    read(folder, as_long=True)
    used = entries(folder)
    for age in (1, 2, 3):
        (old := used[0].with_name(f"old-{age}.gz")).write_bytes(bytes(600_000))
        os.utime(old, (1e9 - age, 1e9 - age))
    read(folder, as_long=True)
    assert entries(folder) == [*used, used[0].with_name("old-1.gz")]


def test_a_run_that_grows_meanwhile_is_taken_as_it_was_and_one_that_is_edited_is_refused(folder):
    path, wanted = folder / "night-8-CPU-0.jsonl", list(read(folder, as_long=False).newest)
    first, second = (read(folder, as_long=True).newest for _ in range(2))
    append_records(path, [failed()])
    assert repr(list(first)) == repr(wanted)
    path.write_text(path.read_text().replace("5.08", "9.08"))
    with pytest.raises(InputError, match="changed while it was being read"):
        list(second)


def test_several_processes_read_the_same(folder):
    assert is_as_a_short_one(folder, count=2)


def test_where_no_process_can_start_this_one_reads(folder, monkeypatch):
    def refuse(*_):
        raise BlockingIOError

    monkeypatch.setattr(processes.ProcessPoolExecutor, "submit", refuse)
    assert is_as_a_short_one(folder, count=2)


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs signal masks")
def test_ctrl_c_cannot_reach_a_process_that_is_still_importing():
    with processes.Processes(2) as pool:
        asked = pool.threads.submit(pool.call, signal.pthread_sigmask, signal.SIG_BLOCK, [])
        assert signal.SIGINT in asked.result()
        assert pool.call(os.getpid) != os.getpid()
