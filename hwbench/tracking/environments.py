"""Where and when a run was made, what differs between two, and which leg of a CI matrix each is.

An upgrade is no new leg: its effect is a change that users want to see. Versions are legs only
where they have been run side by side.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from hwbench.errors import InputError, quote
from hwbench.grouping import grouped
from hwbench.store.folders import fullness
from hwbench.store.schema import Commit, Header, Run, origin_in
from hwbench.wording import first_few

# The cards of a fleet start within this time.
TOGETHER = timedelta(minutes=10)
# An nvbench file gives a run for each device, and their ids differ only after this.
_NVBENCH_FILE = re.compile(r"nvbench-[0-9a-f]+(?=-)")
# The jobs of one commit end within this time of each other.
_SIDE_BY_SIDE = timedelta(hours=6)
# The usual axes of a matrix. Other packages often differ only because these do.
_LIKELIEST = ("python", "torch")


@dataclass(frozen=True)
class Environment:
    """A header without its plan, small enough to keep for years of runs."""

    run_id: str
    started: datetime
    commit: Commit | None
    packages: dict[str, str]
    # The digest of each package's sources.
    code: dict[str, str]
    device_class: str
    card: str
    # The device's details and the run's settings.
    facts: dict[str, object]
    # Who timed it and how, if hwbench did not.
    imported_from: str | None = None
    # Shared with the run whose samples were taken in turn with this one's.
    pair: str | None = None
    # False if its start is only a file's modification time.
    is_ordered: bool = True
    # Its start came from `import --date` or from its commit, so another run may have the same.
    start_was_given: bool = False
    # The name of the file that it was imported from.
    file: str | None = None
    # By package, the digest of the working tree's copy, where another one was imported.
    passed_over: dict[str, str] = field(default_factory=dict)
    # Orders the copies of a run.
    fullness: tuple[int, int] = field(default=(0, 0), compare=False)
    # For a comparison where no commit says which runs belong together, a hash of each planned case.
    cases: frozenset[int] = field(default=frozenset(), compare=False)

    @property
    def commit_name(self) -> str:
        return self.commit.name() if self.commit else "no commit"

    @property
    def libraries(self) -> dict[str, str]:
        """The packages but hwbench, whose releases change no peer and make no leg of a matrix."""
        return {name: version for name, version in self.packages.items() if name != "hwbench"}

    def has_the_code_of(self, other: "Environment") -> bool:
        """Uncommitted code may change between any two runs, but not between a fleet's cards."""
        is_known = (self.commit and not self.commit.dirty) or self.run_id == other.run_id
        return self.may_have_the_code_of(other) and (is_known or self.began_beside(other))

    def may_have_the_code_of(self, other: "Environment") -> bool:
        alike = (self.commit, self.packages) == (other.commit, other.packages)
        shared = self.code.keys() & other.code.keys()
        return alike and all(self.code[name] == other.code[name] for name in shared)

    def has_the_platform_of(self, other: "Environment") -> bool:
        """Whether the libraries and the driver, which a control runs on too, are the same."""
        drivers = (run.facts.get("driver") for run in (self, other))
        return self.libraries == other.libraries and len(set(drivers)) == 1

    def differs_only_in_its_host(self, other: "Environment") -> bool:
        """Without a clean commit, the digests of the sources must vouch for the code."""
        is_clean = self.commit and not self.commit.dirty
        is_known = bool(is_clean or (self.code and self.code == other.code))
        return is_known and self.may_have_the_code_of(other) and self.card != other.card

    def unmeasured_edits(self, earlier: "Environment") -> list[str]:
        """The packages that changed in the working tree, while both imported an installed copy."""
        return [
            name
            for name, digest in self.code.items()
            if digest == earlier.code.get(name)
            and self.passed_over.get(name) != earlier.passed_over.get(name)
        ]

    def began_beside(self, other: "Environment") -> bool:
        return self.card != other.card and abs(self.started - other.started) < TOGETHER


def start_of(header: Header) -> datetime:
    try:
        started = datetime.fromisoformat(header.started)
    except ValueError:
        raise InputError(
            f"run {header.run_id}: its start, {quote(header.started)}, is not a time. "
            "Restore the file from a copy"
        ) from None
    return started if started.tzinfo else started.replace(tzinfo=UTC)


def environment_of(run: Run) -> Environment:
    header, device = run.header, run.header.device
    facts: dict[str, object] = {
        "device id": device.id,
        "memory_bytes": device.memory_bytes,
        "cache_bytes": device.cache_bytes,
        "threads": device.threads,
        **device.details,
        **vars(header.plan.settings),
    }
    is_clockless = came_without_a_date(header)
    has_a_date = header.is_imported and "--date" in dict(header.flags)
    has_a_dated_commit = header.commit is not None and header.commit.time is not None
    start_was_given = has_a_date or (is_clockless and has_a_dated_commit)
    origin = "; ".join(origin_in(device.details)) or header.plan.suite
    return Environment(
        header.run_id,
        start_of(header),
        header.commit,
        header.packages,
        {name: source.digest for name, source in header.code.items()},
        device.device_class,
        device.id,
        facts,
        imported_from=origin if header.is_imported else None,
        pair=header.pair,
        is_ordered=start_was_given or not is_clockless,
        start_was_given=start_was_given,
        file="".join(header.command[2:3]) if header.is_imported else None,
        passed_over={name: s.passed_over for name, s in header.code.items() if s.passed_over},
        fullness=fullness(run),
    )


def came_without_a_date(header: Header) -> bool:
    """Whether it was imported from a file that does not say when it was written."""
    return header.is_imported and header.plan.suite == "nvbench"


def require_an_order(runs: Sequence[Environment]) -> None:
    """Raise an InputError if nothing says which of these runs came first.

    The runs of one commit, and the cards of one file, need no order among themselves.
    """
    if _are_of_one_build(runs):
        return
    if unordered := [run for run in runs if not run.is_ordered]:
        raise InputError(
            f"the order of the runs is unknown: nvbench wrote no date in {_files_of(unordered)}. "
            "Import each file, or its run file, again with `--commit REV` from within a clone that "
            "has the commit, or with `--date WHEN`. If they were imported where they were written: "
            "hwbench import DIR/nvbench-*.jsonl --date mtime --out DIR"
        )
    for alike in grouped((run for run in runs if run.start_was_given), _place_of).values():
        if not _are_of_one_build(alike):
            raise InputError(
                f"the order of the runs is unknown: {_files_of(alike)} are all dated "
                f"{alike[0].started:%Y-%m-%d %H:%M:%S}. Import each again with its own "
                "`--date WHEN`, time of day included, or with its `--commit REV`"
            )


def _are_of_one_build(runs: Sequence[Environment]) -> bool:
    def build(run: Environment) -> str:
        if run.commit and not run.commit.dirty:
            return run.commit.id
        return file[0] if (file := _NVBENCH_FILE.match(run.run_id)) else run.run_id

    return len(set(map(build, runs))) < 2


def _place_of(run: Environment) -> tuple[object, ...]:
    commit = run.commit or Commit("", dirty=False)
    return run.started, commit.time, commit.depth


def _files_of(runs: Sequence[Environment]) -> str:
    return first_few(sorted({f"{run.file} (run {run.run_id})" for run in runs}), 3)


def in_commit_order(runs: Sequence[Environment]) -> list[int]:
    """Their indices, oldest first. A run whose commit has no date keeps the place of its start."""
    order = sorted(range(len(runs)), key=lambda index: (runs[index].started, runs[index].run_id))
    commits = ((index, runs[index].commit) for index in order)
    dated = {index: (c.time, c.depth or 0) for index, c in commits if c and c.time is not None}
    by_commit = iter(sorted(dated, key=dated.__getitem__))
    return [next(by_commit) if index in dated else index for index in order]


def differences(before: Environment, after: Environment) -> dict[str, tuple[object, object]]:
    """The packages and facts that differ. None stands for one that a side lacks."""
    old, new = before.packages | before.facts, after.packages | after.facts
    if before.commit == after.commit and before.code and after.code:
        # Between two commits, other code is no news.
        for facts, run in ((old, before), (new, after)):
            facts.update((f"{name} code", digest) for name, digest in run.code.items())
    return {
        name: (old.get(name), new.get(name))
        for name in (*after.packages, *before.packages, *new, *old)
        if old.get(name) != new.get(name)
    }


def beside(run: Environment, others: Iterable[Environment]) -> list[Environment]:
    """The runs of its commit from about its time, itself included."""
    return [
        other
        for other in others
        if other.commit == run.commit and abs(other.started - run.started) <= _SIDE_BY_SIDE
    ]


def matrix_axes(runs: Sequence[Environment]) -> list[str]:
    """The fewest packages whose versions tell these runs' legs apart."""
    others = sorted({name for run in runs for name in run.libraries} - {*_LIKELIEST})
    axes: list[str] = []

    def legs(names: Sequence[str]) -> int:
        return len({leg_of(run, names) for run in runs})

    for name in (*_LIKELIEST, *others):
        if legs([*axes, name]) > legs(axes):
            axes.append(name)
    return axes


def matrix_axes_in_history(runs: Sequence[Environment]) -> list[str]:
    """Find a history's axes. One commit on two versions of a library is more likely an upgrade."""
    seen = Counter[str]()
    by_commit = grouped(sorted(runs, key=lambda run: run.started), lambda run: run.commit)
    for first, *later in by_commit.values():
        batches = [[first]]
        for run in later:
            if run.started - batches[-1][0].started > _SIDE_BY_SIDE:
                batches.append([])
            batches[-1].append(run)
        seen.update(name for batch in batches if batch[1:] for name in matrix_axes(batch))
    return [name for name, count in seen.items() if count > 1 or name == "python"]


def leg_of(run: Environment, packages: Sequence[str]) -> str:
    """Such as "python 3.13". A patch release stays in its leg."""
    versions = ((name, run.packages.get(name, "none")) for name in packages)
    return ", ".join(f"{name} {'.'.join(version.split('.')[:2])}" for name, version in versions)


def with_leg(name: str, leg: str) -> str:
    return f"{name} ({leg})" if leg else name
