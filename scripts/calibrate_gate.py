#!/usr/bin/env python3
"""Measure how often `hwbench compare` is wrong on this CPU. Needs hwbench installed.

calibrate_gate.py run DIR          add a run of the nightly preset's kernels to DIR/unchanged
calibrate_gate.py run-slowed DIR   add one to DIR/slowed, in which each kernel is 10% slower
calibrate_gate.py rates DIR        compare all pairs, and print the rates
"""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path
from statistics import fmean

from hwbench.errors import InputError
from hwbench.store.folders import read_runs
from hwbench.tracking.changes import Change
from hwbench.tracking.comparison import Comparison, compare
from hwbench.tracking.gate import TIME_THRESHOLD_PCT
from hwbench.tracking.observations import TIME

_KERNELS = "benchmark=optimizer,rowwise_adagrad"
_CAUGHT_SHARE = 0.9


def run(folder: Path, *, slowed: bool) -> int:
    out = folder / ("slowed" if slowed else "unchanged")
    command = [sys.executable, "-m", "hwbench", "run", "nightly", "--select", _KERNELS]
    with tempfile.TemporaryDirectory() as plug_in:
        if slowed:
            metadata = Path(plug_in, "slowed-1.dist-info")
            metadata.mkdir()
            (metadata / "METADATA").write_text("Name: slowed\nVersion: 1\n")
            (metadata / "entry_points.txt").write_text("[hwbench.benchmarks]\na = slowed_kernels\n")
        path = [plug_in, str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        return subprocess.call([*command, "--device", "cpu", "--out", str(out)], env=variables)


def print_rates(folder: Path) -> None:
    unchanged, slowed = (read_runs([folder / name]) for name in ("unchanged", "slowed"))
    if len(unchanged) < 2:
        raise InputError(f"{folder} needs at least two unchanged runs, and ten for a fair rate")
    same = [compare([base], [new], None) for base, new in permutations(unchanged, 2)]
    slower = [compare([base], [new], None) for base, new in product(unchanged, slowed)]
    print(f"{len(unchanged)} unchanged and {len(slowed)} slowed runs on {same[0].sides[0].device}")
    print(f"False alarms: {_share([pair.regressed for pair in same])} ordered pairs")
    quiet, loud = _times_by_case(same), _times_by_case(slower)
    print(f"Caught: {_share([c.regression for own in loud.values() for c in own])} slowed kernels")
    print("\n| Kernel | Spread | Without control | Slowed by | Caught | Smallest | Inconclusive |")
    print("|---" * 7 + "|")
    for case, own in quiet.items():
        bare = [math.log(float(c.after or 0) / float(c.before or 0)) for c in own]
        cells = (
            f"{_spread([_log(change.percent) for change in own]):.1f}%",
            f"{_spread(bare):.1f}%",
            f"{100 * math.expm1(fmean(_log(change.percent) for change in loud[case])):.1f}%",
            f"{100 * fmean(change.regression for change in loud[case]):.0f}%",
            f"{_smallest_caught(own):.1f}%",
            f"{100 * fmean(change.verdict == 'inconclusive' for change in own):.0f}%",
        )
        print(f"| {case} | {' | '.join(cells)} |")


def _times_by_case(comparisons: Sequence[Comparison]) -> dict[str, list[Change]]:
    cases: dict[str, list[Change]] = {}
    for comparison in comparisons:
        for change in comparison.changes:
            if change.metric == TIME:
                cases.setdefault(change.case, []).append(change)
    return cases


def _smallest_caught(unchanged: Sequence[Change]) -> float:
    """The slowdown which, added to each pair of unchanged runs, is caught in nine of ten."""
    needed = sorted(
        max(_log(TIME_THRESHOLD_PCT) - _log(change.percent), -_log(change.interval[0]))
        for change in unchanged
        if change.interval
    )
    return 100 * math.expm1(needed[math.ceil(_CAUGHT_SHARE * len(needed)) - 1])


def _log(percent: float | None) -> float:
    return math.log1p((percent or 0) / 100)


def _spread(differences: Sequence[float]) -> float:
    """The standard deviation of one run, in percent."""
    return 100 * math.sqrt(fmean(difference**2 for difference in differences) / 2)


def _share(hits: Sequence[bool]) -> str:
    return f"{100 * fmean(hits):.1f}%, {sum(hits)} of {len(hits)}"


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in ("run", "run-slowed", "rates"):
        sys.exit(__doc__)
    action, folder = sys.argv[1], Path(sys.argv[2])
    if action != "rates":
        sys.exit(run(folder, slowed=action == "run-slowed"))
    try:
        print_rates(folder)
    except InputError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
