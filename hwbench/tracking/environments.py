"""Where and when a run was made, and what differs between two."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from hwbench.errors import InputError, quote
from hwbench.store.schema import Commit, Header, origin_in

# The cards of a fleet start within this time.
_TOGETHER = timedelta(minutes=10)


@dataclass(frozen=True)
class Environment:
    """A header without its plan, small enough to keep for years of runs."""

    run_id: str
    started: datetime
    commit: Commit | None
    packages: dict[str, str]
    # The digest of each package's sources.
    code: dict[str, str]
    card: str
    # The device's details and the run's settings.
    facts: dict[str, object]
    # Who timed it and how, if hwbench did not.
    imported_from: str | None = None
    # Shared with the run whose samples were taken in turn with this one's.
    pair: str | None = None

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
        alike = (self.commit, self.packages) == (other.commit, other.packages)
        shared = self.code.keys() & other.code.keys()
        alike = alike and all(self.code[name] == other.code[name] for name in shared)
        return alike and (is_known or self.began_beside(other))

    def began_beside(self, other: "Environment") -> bool:
        return self.card != other.card and abs(self.started - other.started) < _TOGETHER


def environment_of(header: Header) -> Environment:
    try:
        started = datetime.fromisoformat(header.started)
    except ValueError:
        raise InputError(
            f"run {header.run_id}: its start, {quote(header.started)}, is not a time. "
            "Restore the file from a copy"
        ) from None
    device = header.device
    facts: dict[str, object] = {
        "device id": device.id,
        "memory_bytes": device.memory_bytes,
        "cache_bytes": device.cache_bytes,
        "threads": device.threads,
        **device.details,
        **vars(header.plan.settings),
    }
    started = started if started.tzinfo else started.replace(tzinfo=UTC)
    code = {name: source.digest for name, source in header.code.items()}
    named = header.run_id, started, header.commit, header.packages, code
    return Environment(*named, device.id, facts, _origin(header), header.pair)


def in_commit_order(runs: Sequence[Environment]) -> list[int]:
    """Their indices, oldest first. A run whose commit has no date keeps the place of its start."""
    order = sorted(range(len(runs)), key=lambda index: (runs[index].started, runs[index].run_id))
    commits = ((index, runs[index].commit) for index in order)
    dated = {i: (own.time, own.depth or 0) for i, own in commits if own and own.time is not None}
    by_commit = iter(sorted(dated, key=dated.__getitem__))
    return [next(by_commit) if index in dated else index for index in order]


def _origin(header: Header) -> str | None:
    if not header.is_imported:
        return None
    return "; ".join(origin_in(header.device.details)) or header.plan.suite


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
