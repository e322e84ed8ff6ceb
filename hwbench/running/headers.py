"""Begin a run, or make sure that an interrupted one can go on."""

import secrets
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from hwbench.errors import InputError
from hwbench.planning.protocol import REGISTRY
from hwbench.running.git import commit_at
from hwbench.running.sources import ImportedCode
from hwbench.store.schema import Commit, Device, Header, Plan, Source

_START_ANEW = "Start a new run instead"


@dataclass(frozen=True)
class Launch:
    """What the runs of one command have in common. Their equal start is what links them."""

    plan: Plan
    command: list[str]
    commit: Commit | None = field(default_factory=lambda: commit_at(Path.cwd()))
    started: datetime = field(default_factory=lambda: datetime.now(UTC))


def new_header(launch: Launch, device: Device, packages: dict[str, str]) -> Header:
    now = launch.started
    return Header(
        run_id=f"{now:%Y%m%d-%H%M%S}-{device.spec.replace(':', '')}-{secrets.token_hex(3)}",
        started=now.isoformat(timespec="milliseconds"),
        command=launch.command,
        commit=launch.commit,
        packages=packages,
        device=device,
        plan=launch.plan,
    )


def with_code(header: Header, code: ImportedCode) -> Header:
    """The working tree's commit says nothing about a copy that was installed from another."""
    commit = code.sources[code.stale[0]].commit if code.stale else header.commit
    return replace(header, commit=commit, code=code.sources)


def require_same_plan(stored: Plan, asked: Plan | None) -> None:
    if asked and replace(asked, suite=stored.suite) != stored:
        raise InputError(
            "that run has another plan. To finish it, give --resume without a suite, --select, "
            "--optimizer or --model"
        )
    for case in stored.cases:
        benchmark = REGISTRY.get(case.benchmark)
        if benchmark is None:
            raise InputError(f"that run needs the benchmark {case.benchmark!r}: install it first")
        if benchmark.method_version != case.method_version:
            raise InputError(f"{case.benchmark} is measured in another way now. {_START_ANEW}")


def require_same_machine(header: Header, device: Device, packages: dict[str, str]) -> None:
    before = header.device
    if before.identity != device.identity:
        raise InputError(
            f"that run is from another device: {before.device_class} (id {before.id}), not "
            f"{device.device_class} (id {device.id}). Resume it there, or start a new run"
        )
    for name, version in header.packages.items():
        if packages.get(name) != version:
            now = packages.get(name, "none")
            raise InputError(f"that run used {name} {version}, and this is {now}. {_START_ANEW}")


def require_same_code(header: Header, sources: dict[str, Source]) -> None:
    """A run from before sources were recorded can only be held to its versions."""
    for name, before in header.code.items():
        if name not in sources or sources[name].digest != before.digest:
            restore = f"commit {before.commit.name()}" if before.commit else "the code that it had"
            raise InputError(
                f"that run imported other sources of {name}. Go back to {restore}, or start a new "
                "run"
            )
