"""Choose, from the runs of BASE and NEW, those that are set against each other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hwbench.errors import InputError
from hwbench.grouping import grouped
from hwbench.store.folders import fullness
from hwbench.store.schema import Run
from hwbench.tracking.environments import Environment, differences, environment_of
from hwbench.tracking.legs import beside, leg_of, telling_packages, with_leg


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
    def have_the_same_packages(self) -> bool:
        runs = [*self.base, *self.new]
        return all(run.libraries == runs[0].libraries for run in runs)


class Listed(NamedTuple):
    """A run without its results."""

    device: str
    environment: Environment
    fullness: tuple[int, int]


def listed(runs: Iterable[Run]) -> dict[str, Listed]:
    """The fullest copy of each."""
    every = (
        Listed(run.header.device.device_class, environment_of(run.header), fullness(run))
        for run in runs
    )
    return {run.environment.run_id: run for run in sorted(every, key=lambda run: run.fullness)}


def sides_of(
    base: Mapping[str, Listed], new: Mapping[str, Listed], *, every_device: bool
) -> list[Sides]:
    older = {run_id: run for run_id, run in base.items() if run_id not in new} or base
    olds, news = _by_device(older), _by_device(new)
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
        for sides in _on_device(device, olds.get(device, []), news.get(device, []))
    ]


def _by_device(runs: Mapping[str, Listed]) -> dict[str, list[Environment]]:
    ordered = sorted(runs.values(), key=lambda r: (r.environment.started, r.environment.run_id))
    by_device = grouped(ordered, lambda run: run.device)
    return {device: [run.environment for run in own] for device, own in by_device.items()}


def _on_device(device: str, olds: list[Environment], news: list[Environment]) -> list[Sides]:
    if not (olds and news):
        return [Sides(device, _of_the_newest_code(olds), _of_the_newest_code(news))]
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
        found.append(_chosen(with_leg(device, leg), like, own))
    return found


def _chosen(name: str, olds: list[Environment], news: list[Environment]) -> Sides:
    """No pool of other runs tells as much as the one that was sampled in turn with the newest."""
    newest = news[-1]
    for run in olds if newest.pair else []:
        if run.pair == newest.pair and run.run_id != newest.run_id:
            return Sides(name, [run], [newest])
    return Sides(name, _of_the_newest_code(olds), _of_the_newest_code(news))


def _of_the_newest_code(runs: list[Environment]) -> list[Environment]:
    return [run for run in runs if run.has_the_code_of(runs[-1])]
