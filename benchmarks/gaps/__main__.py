"""Time all that users call, in turn with its peer and its ceiling, and list the worst gaps first.

python -m benchmarks.gaps                      all but the long rows
python -m benchmarks.gaps "^AdamW.*large"      the rows whose names match
python -m benchmarks.gaps --against ../older   with another checkout as the peer
"""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.gaps import Checkout, Row, Work, commands, steps
from hwbench.accelerators import accelerator_of
from hwbench.store.schema import Settings
from hwbench.timing.clocks import CacheFlusher, cpu_clock
from hwbench.timing.sampling import (
    Estimate,
    Reading,
    median_with_interval,
    paired_ratio,
    sample_interleaved,
)
from tests.processes import CHECKOUT

# The fewest that give a 95% interval.
ROUNDS = 6
# A step's time in one round is the median of these.
STEPS = Settings(sample_s=0.05, min_samples=3, max_samples=31)
SLOW_CALLS = Settings(sample_s=5, min_samples=3, max_samples=9, target_interval_pct=0)

# Some work, and the version whose hwoptim it calls.
Side = tuple[Work, Checkout | None]


class Finding(NamedTuple):
    name: str
    seconds: Estimate
    rounds: int
    # For "peer" and "ceiling": what that is, and our time over its time.
    ratios: dict[str, tuple[str, Estimate]]

    @property
    def distance(self) -> float:
        return max((ratio.median for _, ratio in self.ratios.values()), default=0)

    def cells(self) -> list[str]:
        cells = [self.name, f"{1e3 * self.seconds.median:,.3f}", str(self.rounds)]
        for role in ("peer", "ceiling"):
            label, ratio = self.ratios.get(role, ("", None))
            is_behind = ratio and role == "peer" and ratio.low > 1 and self.rounds >= ROUNDS
            behind = " behind" if is_behind else ""
            cells += ["{:.2f} ({:.2f}–{:.2f}){}".format(*ratio, behind) if ratio else "", label]
        return cells


class LackingError(Exception):
    """The other checkout cannot run a row."""


class Bench:
    def __init__(self, against: Path | None, rounds: int | None) -> None:
        self._ours, self._other = Checkout(CHECKOUT), against and Checkout(against)
        self._flush = CacheFlusher("cpu", accelerator_of("cpu").cache_bytes())
        self._rounds = rounds

    def measure(self, row: Row) -> Iterator[Finding]:
        """Build a step's sides anew for each round, in changing order.

        Where its tensors happen to lie can change a large step's time by half, and more calls on
        the same tensors would only narrow the interval around that luck.
        """
        is_quick = bool(row.caches) and not row.is_long
        rounds = self._rounds
        fixed = Settings(min_samples=rounds, max_samples=rounds) if rounds else SLOW_CALLS
        seconds = {cache: defaultdict(list) for cache in row.caches or [""]}
        labels, bytes_moved = {}, 0
        for number in range((rounds or ROUNDS) if is_quick else 1):
            sides = {}
            for role in ("ours", "peer", "ceiling")[:: -1 if number % 2 else 1]:
                if side := self._side(row, role, bytes_moved):
                    sides[role], labels[role] = side, side[0].label
                    bytes_moved = side[0].bytes_moved if role == "ours" else bytes_moved
            for cache, by_role in seconds.items():
                samplers = [partial(self._sample, *side, cache) for side in sides.values()]
                readings = sample_interleaved(samplers, STEPS if is_quick else fixed, is_warm=True)
                for role, series in zip(sides, readings, strict=True):
                    times = [reading.seconds for reading in series]
                    by_role[role] += [statistics.median(times)] if is_quick else times
        for cache, by_role in seconds.items():
            own = by_role.pop("ours")
            ratios = {role: (labels[role], paired_ratio(own, by_role[role])) for role in by_role}
            name = ", ".join(filter(None, [row.name, cache]))
            yield Finding(name, median_with_interval(own), len(own), ratios)

    def _side(self, row: Row, role: str, bytes_moved: int) -> Side | None:
        if role == "ours":
            return _tried(row.ours(self._ours), self._ours)
        if not self._other:
            build = (
                row.peer if role == "peer" else row.ceiling and partial(row.ceiling, bytes_moved)
            )
            return build and _tried(build(), None)
        if role == "ceiling":
            return None
        try:
            theirs = row.ours(self._other)._replace(label=self._other.roots[0].name)
            return _tried(theirs, self._other)
        except Exception as error:
            raise LackingError(str(error).strip().partition("\n")[0]) from error

    def _sample(self, work: Work, checkout: Checkout | None, cache: str) -> Reading:
        def prepare() -> None:
            # Two calls, because after the others' work one leaves a small step slow.
            for _ in range(2 * (cache == "warm")):
                work.prepare()
                work.run()
            work.prepare()
            if cache == "cold":
                self._flush()

        with checkout.imported() if checkout else nullcontext():
            return cpu_clock(work.run, prepare)


def _tried(work: Work, checkout: Checkout | None) -> Side:
    """Run it once, which compiles, makes state and fills the caches on disk."""
    with checkout.imported() if checkout else nullcontext():
        cpu_clock(work.run, work.prepare)
    return work, checkout


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gaps", None, __doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "names", nargs="*", type=re.compile, default=[re.compile("")], help="regular expressions"
    )
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="the peer of every row")
    parser.add_argument("--long", action="store_true", help="the long rows, and only those")
    parser.add_argument("--rounds", type=int, help="6 or more give a 95%% interval")
    parser.add_argument("--list", action="store_true", help="name the rows, and time nothing")
    options = parser.parse_args(arguments)
    if options.against and not (options.against / "optimizers/hwoptim").is_dir():
        parser.error(f"{options.against} is no checkout: make one with `git worktree add`")
    rows = [
        row
        for row in (*steps.rows(), *commands.rows())
        if row.is_long == options.long and any(p.search(row.name) for p in options.names)
    ]
    if not rows:
        parser.error("no row has such a name: see --list, and --list --long")
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        return

    bench, findings, lacking = Bench(options.against, options.rounds), [], []
    for row in rows:
        try:
            for finding in bench.measure(row):
                print(*filter(None, finding.cells()), sep=" | ", file=sys.stderr, flush=True)
                findings.append(finding)
        except LackingError as error:
            lacking.append(f"{row.name} ({error})")
    headings = (
        "Row",
        "ms",
        "Rounds",
        "Time over the peer's",
        "Peer",
        "Over the ceiling's",
        "Ceiling",
    )
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[1].justify = table.columns[2].justify = "right"
    for finding in sorted(findings, key=lambda finding: -finding.distance):
        table.add_row(*finding.cells())
    device = accelerator_of("cpu").describe(torch.get_num_threads())
    print(f"{device.device_class}, torch {torch.__version__}. The worst gap is first.")
    print("Ratios are medians over rounds, with a 95% interval or, under 6 rounds, their range.\n")
    Console(width=250, markup=False, highlight=False).print(table)
    if lacking:
        print("\nThe other checkout could not run:", *lacking, sep="\n  ")


if __name__ == "__main__":
    main()
