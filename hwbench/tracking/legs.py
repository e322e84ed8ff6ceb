"""Tell the legs of a CI matrix apart, such as one commit's runs on two versions of Python.

An upgrade is no new leg: its effect is a change that users want to see. Versions are legs only
where they have been run side by side.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta

from hwbench.grouping import grouped
from hwbench.tracking.environments import Environment

# The jobs of one commit end within this time of each other.
_SIDE_BY_SIDE = timedelta(hours=6)
# The usual axes of a matrix. Other packages often differ only because these do.
_LIKELIEST = ("python", "torch")


def beside(run: Environment, others: Iterable[Environment]) -> list[Environment]:
    """The runs of its commit from about its time, itself included."""
    return [
        other
        for other in others
        if other.commit == run.commit and abs(other.started - run.started) <= _SIDE_BY_SIDE
    ]


def telling_packages(runs: Sequence[Environment]) -> list[str]:
    """The fewest packages whose versions tell these runs' legs apart."""
    others = sorted({name for run in runs for name in run.libraries} - {*_LIKELIEST})
    telling: list[str] = []

    def legs(names: Sequence[str]) -> int:
        return len({leg_of(run, names) for run in runs})

    for name in (*_LIKELIEST, *others):
        if legs([*telling, name]) > legs(telling):
            telling.append(name)
    return telling


def telling_in_history(runs: Sequence[Environment]) -> list[str]:
    """One commit that was run on two versions of a library is more likely an upgrade."""
    seen = Counter[str]()
    for own in grouped(sorted(runs, key=lambda run: run.started), lambda run: run.commit).values():
        batches = [[own[0]]]
        for run in own[1:]:
            if run.started - batches[-1][0].started > _SIDE_BY_SIDE:
                batches.append([])
            batches[-1].append(run)
        seen.update(name for batch in batches if batch[1:] for name in telling_packages(batch))
    return [name for name, count in seen.items() if count > 1 or name == "python"]


def leg_of(run: Environment, packages: Sequence[str]) -> str:
    """Such as "python 3.13". A patch release stays in its leg."""
    versions = ((name, run.packages.get(name, "none")) for name in packages)
    return ", ".join(f"{name} {'.'.join(version.split('.')[:2])}" for name, version in versions)


def with_leg(name: str, leg: str) -> str:
    return f"{name} ({leg})" if leg else name
