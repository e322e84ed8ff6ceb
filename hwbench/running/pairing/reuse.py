"""Tell what two copies have in common, so that it is compiled or trained only once."""

import re
import shutil
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path

from hwbench.running.pairing.isolation import Tree
from hwbench.running.sources import OURS
from hwbench.store.schema import Record

_DEFINITION = re.compile(rb"^(?:def|class) +(\w+)", re.MULTILINE)


def are_alike(one: Tree, other: Tree, packages: Collection[str]) -> bool:
    """Whether these are all ours, and the same in both, data included. A user's may read more."""
    return all(name in OURS and _is_alike(one, other, name) for name in packages)


def recalled(record: Record) -> Record:
    """The other side's record of a case, marked as such."""
    return replace(record, details=record.details | {"trained_once_for_both": True})


def pass_on_kernels(source: Tree, target: Tree) -> None:
    """Copy what Numba has compiled of hwoptim, if both sides have the same one.

    Only its cache is safe to copy: it is keyed by every source, and Numba's usual one is not.
    """
    if "hwoptim" not in source.modules or not _is_alike(source, target, "hwoptim"):
        return
    here, there = (tree.modules["hwoptim"] for tree in (source, target))
    for file in [*here.rglob("*.py"), *here.rglob("*.nb[ic]")]:
        (copy := there / file.relative_to(here)).parent.mkdir(exist_ok=True)
        # With its date, by which Numba knows a source.
        shutil.copy2(file, copy)


def only_adds(old: Tree, new: Tree) -> bool:
    """Whether every module, function and class is still where it was: nothing has been renamed."""

    def is_kept(file: Path) -> bool:
        now = new.copy / file.relative_to(old.copy)
        names = (set(_DEFINITION.findall(own.read_bytes())) for own in (file, now))
        return now.is_file() and next(names) <= next(names)

    return all(is_kept(file) for file in old.copy.rglob("*.py") if file.is_file())


def _is_alike(one: Tree, other: Tree, package: str) -> bool:
    return _have_the_same_files(one.modules.get(package), other.modules.get(package))


@cache
def _have_the_same_files(one: Path | None, other: Path | None) -> bool:
    def content(folder: Path) -> dict[Path, bytes]:
        files = (file for file in folder.rglob("*") if "__pycache__" not in file.parts)
        return {file.relative_to(folder): file.read_bytes() for file in files if file.is_file()}

    return content(one) == content(other) if one and other else one == other
