"""Choose, from the runs of BASE and NEW, those that are set against each other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from hwbench.errors import InputError
from hwbench.grouping import grouped
from hwbench.store.folders import fullness
from hwbench.store.schema import Run
from hwbench.tracking.environments import (
    Environment,
    beside,
    differences,
    environment_of,
    leg_of,
    require_an_order,
    telling_packages,
    with_leg,
)


@dataclass(frozen=True)
class Sides:
    """The runs that were compared on one device, or in one leg of its matrix. Oldest first."""

    device: str
    base: list[Environment]
    new: list[Environment]

    @property
    def differences(self) -> dict[str, tuple[object, object]]:
        return differences(self.base[-1], self.new[-1]) if self.base and self.new else {}

    @property
    def ran_the_same_code(self) -> bool:
        if not (self.base and self.new):
            return False
        base, new = self.base[-1], self.new[-1]
        return bool(new.code) and (base.code, base.packages) == (new.code, new.packages)

    @property
    def are_a_pair(self) -> bool:
        pair = self.new[-1].pair if self.new else None
        return pair is not None and any(run.pair == pair for run in self.base)

    @property
    def are_one_commit(self) -> bool:
        commits = {run.commit for run in (*self.base, *self.new)}
        return len(commits) == 1 and all(commit and not commit.dirty for commit in commits)

    @property
    def have_one_platform(self) -> bool:
        first, *others = *self.base, *self.new
        return all(map(first.has_the_platform_of, others))

    @property
    def unmeasured_edits(self) -> list[str]:
        return self.new[-1].unmeasured_edits(self.base[-1]) if self.base and self.new else []


class Listed(NamedTuple):
    """A run without its results."""

    device: str
    environment: Environment
    fullness: tuple[int, int]
    # A hash of each planned case, where no commit says which runs belong together.
    cases: frozenset[int]


def listed(runs: Iterable[Run]) -> dict[str, Listed]:
    """The fullest copy of each."""
    every = sorted(map(_listed, runs), key=lambda run: run.fullness)
    return {run.environment.run_id: run for run in every}


def _listed(run: Run) -> Listed:
    header = run.header
    cases = [] if header.commit and not header.commit.dirty else header.plan.cases
    keys = frozenset(hash(case.key) for case in cases)
    return Listed(header.device.device_class, environment_of(header), fullness(run), keys)


def sides_of(
    base: Mapping[str, Listed], new: Mapping[str, Listed], *, every_device: bool
) -> list[Sides]:
    older = {run_id: run for run_id, run in base.items() if run_id not in new} or base
    olds, news, known = _by_device(older), _by_device(new), {**base, **new}
    if not olds.keys() & news.keys():
        remedy = "Compare runs from like hardware, with the same thread count"
        if any("published_card" in r.environment.facts for r in (*base.values(), *new.values())):
            remedy = "To set a card against its published times, `show` a folder that has both"
        raise InputError(
            f"no device is on both sides: BASE has {'; '.join(olds)}, and NEW has "
            f"{'; '.join(news)}. {remedy}"
        )
    return [
        sides
        for device in (olds | news if every_device else news)
        for sides in _on_device(device, olds.get(device, []), news.get(device, []), known)
    ]


def _by_device(runs: Mapping[str, Listed]) -> dict[str, list[Environment]]:
    def place(run: Listed) -> tuple[datetime, int, str]:
        own = run.environment
        return own.started, (own.commit and own.commit.depth) or 0, own.run_id

    by_device = grouped(sorted(runs.values(), key=place), lambda run: run.device)
    return {device: [run.environment for run in own] for device, own in by_device.items()}


def _on_device(
    device: str, olds: list[Environment], news: list[Environment], known: Mapping[str, Listed]
) -> list[Sides]:
    if not (olds and news):
        return [Sides(device, _of_the_newest_code(olds, known), _of_the_newest_code(news, known))]
    latest = beside(news[-1], news)
    packages = telling_packages(latest) or telling_packages(beside(olds[-1], olds))
    legs = grouped(latest, lambda run: leg_of(run, packages))
    found = []
    for leg in sorted(legs):
        own = [run for run in news if leg_of(run, packages) == leg]
        like = [run for run in olds if leg_of(run, packages) == leg]
        # A library that the base never had is an upgrade. Another Python beside the others is not.
        if not like and (len(legs) == 1 or "python" not in packages):
            like = olds
        name, newest = with_leg(device, leg), own[-1]
        # No pool of other runs tells as much as the one that was sampled in turn with the newest.
        if partner := [r for r in like if newest.pair and r.pair == newest.pair and r != newest]:
            found.append(Sides(name, partner[:1], [newest]))
        else:
            found.append(Sides(name, *(_of_the_newest_code(runs, known) for runs in (like, own))))
    return found


def _of_the_newest_code(runs: list[Environment], known: Mapping[str, Listed]) -> list[Environment]:
    """Its repeats; and where no commit tells, the newest run of each other program or suite."""
    chosen: list[Environment] = []

    def overlaps(run: Environment, other: Environment) -> bool:
        programs = {own.facts.get("program") for own in (run, other)} - {None}
        return len(programs) < 2 and bool(known[run.run_id].cases & known[other.run_id].cases)

    for run in reversed(runs):
        if run.has_the_code_of(runs[-1]):
            chosen.append(run)
        elif not run.may_have_the_code_of(runs[-1]):
            require_an_order([run, runs[-1]])
        elif newer := next((other for other in chosen if overlaps(run, other)), None):
            require_an_order([run, newer])
        else:
            chosen.append(run)
    return chosen[::-1]
