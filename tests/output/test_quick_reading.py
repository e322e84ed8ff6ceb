"""msgspec reads the usual lines, and must give just what the general reader gives."""

import json
import random
from pathlib import Path

import pytest

from hwbench.errors import InputError
from hwbench.store import runfile

pytest.importorskip("msgspec")

GOLDEN = sorted(Path(__file__).parent.glob("format-*.jsonl"))
ODD = [
    *("NaN", "-Infinity", "1", "", "\udcff", "noise", "header", None, True, [], {}, [1], ["NaN"]),
    *(0, 1, 2, 1.0, -0.0, 5e-324, 0.1 + 0.2, 2**53 + 1, 2**64, 10**30, float("nan"), float("inf")),
]


def both_ways(content):
    def read():
        try:
            return repr(runfile.run_in(content, Path("run.jsonl")))
        except InputError as error:
            return str(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runfile, "_as_written", lambda *_: None)
        general = read()
    return read(), general


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_a_stored_run_reads_the_same(path):
    quick, general = both_ways(path.read_bytes())
    assert quick == general
    assert runfile._as_written(path.read_bytes().splitlines()[1])


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_so_does_one_with_any_value_changed_or_missing(path):
    choose, lines = random.Random(0).choice, path.read_text().splitlines()[:2]
    for _ in range(400):
        items = list(map(json.loads, lines))
        holder, key = choose(list(places_in(items[1])))
        if choose(range(5)):
            holder[key] = choose(ODD)
        else:
            del holder[key]
        text = "\n".join(json.dumps(item, separators=(",", ":")) for item in items)
        quick, general = both_ways(text.encode())
        assert quick == general
