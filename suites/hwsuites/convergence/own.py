"""Find a user's workload or text file by the name that a case gives it. No torch is imported."""

import os
from pathlib import Path

from hwbench.errors import InputError, UnavailableError, describe
from hwbench.store.files import refuse_lfs_pointer
from hwbench.store.privacy import FINGERPRINT_MARK, fingerprinted, selectable_name
from hwsuites.convergence.workload import Workload
from hwsuites.importing import import_named

LEAST_TEXT_BYTES, MOST_TEXT_BYTES = 20_000, 256 << 20
FINE_TUNING_PREFIX = "hf:"


def is_fine_tuning(name: str) -> bool:
    return name.startswith(FINE_TUNING_PREFIX) and FINGERPRINT_MARK in name


def is_text_file(name: str) -> bool:
    return FINGERPRINT_MARK in name and not is_fine_tuning(name)


def variable_for(name: str) -> str:
    """A run file holds no path, so the worker learns it from its environment."""
    kind = "JOB" if is_fine_tuning(name) else "TEXT"
    return f"HWBENCH_{kind}_{name.rpartition(FINGERPRINT_MARK)[2].upper()}"


def announce_text(path: Path) -> str:
    """Return the file's name as a workload, which workers that start from now on can read."""
    name = _name_of(path, _read(path))
    os.environ[variable_for(name)] = str(path.resolve())
    return name


def text_of(name: str) -> str:
    if location := os.environ.get(variable_for(name)):
        path = Path(location)
        if path.is_file() and variable_for(_name_of(path, text := _read(path))) == variable_for(
            name
        ):
            return text
    raise UnavailableError(f"the text {name} is not here, or has changed: name it with --workload")


def _name_of(path: Path, text: str) -> str:
    return fingerprinted(selectable_name(path), text)


def require_within_the_limit(path: Path) -> None:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise InputError(f"it is over the limit of {MOST_TEXT_BYTES >> 20} MiB. Use a part of it")


def read_text(path: Path) -> str:
    require_within_the_limit(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as UTF-8") from None
    refuse_lfs_pointer(text[:LEAST_TEXT_BYTES].encode())
    return text


def _read(path: Path) -> str:
    if len((text := read_text(path)).encode()) < LEAST_TEXT_BYTES:
        raise InputError(f"it is too short to learn from. Use {LEAST_TEXT_BYTES:,} bytes or more")
    return text


def named_workload(name: str) -> Workload:
    from hwbench.running.switches import seed_generators

    make = import_named(name)
    # Data that is shuffled or made up must come out the same in every process.
    seed_generators(0)
    try:
        workload = make() if callable(make) else make
    except (Exception, SystemExit) as error:
        raise InputError(f"calling it raised {describe(error)}") from None
    if not isinstance(workload, Workload):
        raise InputError(
            f"it gives a {type(workload).__name__}. "
            "Name a function that returns a hwsuites.convergence.Workload"
        )
    return workload
