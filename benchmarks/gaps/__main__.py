"""Time all that users call, in turn with its peer and its ceiling, and list the worst gaps first.

python -m benchmarks.gaps                      all but the long rows
python -m benchmarks.gaps "^AdamW.*large"      the rows whose names match
python -m benchmarks.gaps --against ../older   with another checkout as the peer
"""

import argparse
import re
import sys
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

STEPS = Settings(sample_s=0.4, min_samples=9, max_samples=200)
PROCESSES = Settings(sample_s=5, min_samples=3, max_samples=9, target_interval_pct=0)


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
            is_behind = ratio and role == "peer" and ratio.low > 1 and self.rounds >= 6
            behind = " behind" if is_behind else ""
            cells += ["{:.2f} ({:.2f}–{:.2f}){}".format(*ratio, behind) if ratio else "", label]
        return cells


class Bench:
    def __init__(self, against: Path | None, rounds: int | None) -> None:
        self._ours, self._other = Checkout(CHECKOUT), against and Checkout(against)
        self._flush = CacheFlusher("cpu", accelerator_of("cpu").cache_bytes())
        self._fixed = rounds and Settings(min_samples=rounds, max_samples=rounds)
        self.lacking: list[str] = []

    def measure(self, row: Row) -> Iterator[Finding]:
        ours = _tried(row.ours(self._ours), self._ours)
        sides = {"ours": (ours, self._ours)}
        if self._other:
            try:
                theirs = _tried(row.ours(self._other), self._other)
            except Exception as error:
                self.lacking.append(f"{row.name} ({str(error).strip().splitlines()[0]})")
                return
            sides["peer"] = theirs._replace(label=self._other.roots[0].name), self._other
        else:
            if row.peer:
                sides["peer"] = _tried(row.peer(), None), None
            if row.ceiling:
                sides["ceiling"] = _tried(row.ceiling(ours), None), None
        settings = self._fixed or (STEPS if row.caches and not row.is_long else PROCESSES)
        for cache in row.caches or [""]:
            samplers = [partial(self._sample, *side, cache) for side in sides.values()]
            own, *others = (
                [reading.seconds for reading in series]
                for series in sample_interleaved(samplers, settings, is_warm=settings is not STEPS)
            )
            ratios = {
                role: (sides[role][0].label, paired_ratio(own, seconds))
                for role, seconds in zip(list(sides)[1:], others, strict=True)
            }
            name = ", ".join(filter(None, [row.name, cache]))
            yield Finding(name, median_with_interval(own), len(own), ratios)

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


def _tried(work: Work, checkout: Checkout | None) -> Work:
    """Run it once, which compiles, makes state and fills the caches on disk."""
    with checkout.imported() if checkout else nullcontext():
        cpu_clock(work.run, work.prepare)
    return work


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

    bench, findings = Bench(options.against, options.rounds), []
    for row in rows:
        for finding in bench.measure(row):
            print(*filter(None, finding.cells()), sep=" | ", file=sys.stderr, flush=True)
            findings.append(finding)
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
    if bench.lacking:
        print("\nThe other checkout could not run:", *bench.lacking, sep="\n  ")


if __name__ == "__main__":
    main()
