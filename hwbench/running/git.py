"""Ask git about a folder. Without git, or outside a repository, the answers are empty."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from hwbench.store.schema import Commit


def commit_at(folder: Path) -> Commit | None:
    if not (commit := commit_named(folder, "HEAD")):
        return None
    return replace(commit, dirty=bool(_git(folder, "status", "--porcelain", "-uno")))


def commit_named(folder: Path, name: str) -> Commit | None:
    found = _git(folder, "rev-list", "-1", "--timestamp", name, "--").split()
    if not found:
        return None
    is_shallow = _git(folder, "rev-parse", "--is-shallow-repository").strip() == "true"
    count = "" if is_shallow else _git(folder, "rev-list", "--count", name, "--").strip()
    return Commit(found[1], dirty=False, time=int(found[0]), depth=int(count) if count else None)


def is_tracked(path: Path) -> bool:
    """Whether git has the file, or any file in the folder."""
    return bool(_git(path.parent, "ls-files", "--", path.name))


def python_files_in_repository(folder: Path) -> tuple[Path, list[Path]]:
    """The top of the repository that holds the folder, and its tracked modules from there."""
    top = Path(_git(folder, "rev-parse", "--show-toplevel").rstrip("\n") or folder)
    return top, [Path(name) for name in _git(top, "ls-files", "-z", "*.py").split("\0") if name]


def _git(folder: Path, *arguments: str) -> str:
    if not shutil.which("git"):
        return ""
    # `git status` would otherwise rewrite the user's index.
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    return os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout)
