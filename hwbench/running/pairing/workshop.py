"""Keep one command's copies of a repository, each built and ready to import from."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from hwbench.running import git
from hwbench.running.pairing import copies, isolation
from hwbench.running.pairing.isolation import Tree
from hwbench.running.pairing.repository import Repository, Revision
from hwbench.store.schema import Commit


@dataclass(frozen=True)
class Version:
    tree: Tree
    commit: Commit | None


class Workshop:
    def __init__(
        self, repository: Repository, scratch: Path, build: str | None, say: Callable[[str], None]
    ) -> None:
        self._repository, self._scratch, self._build, self._say = repository, scratch, build, say
        self._numbers = count()
        self._revisions: dict[str, Version] = {}
        self._working: Version | None = None
        # The files of the benchmarks, within the working tree's copy.
        self._lendable: list[Path] = []
        self._said_lent = False

    def working_tree(self) -> Version:
        if self._working is None:
            top, copy = self._repository.top, self._new_folder()
            commit = git.commit_at(top)
            copies.copy_working_tree(top, copy)
            self._working = Version(self._built("the working tree", copy), commit)
        return self._working

    def revision(self, revision: Revision) -> Version:
        """Raises a BuildError if it does not build."""
        if revision.id not in self._revisions:
            copy = self._new_folder()
            copies.copy_revision(self._repository.top, revision.id, copy, revision.name)
            self._lend_benchmarks(copy, revision.name)
            tree = self._built(revision.name, copy)
            self._revisions[revision.id] = Version(
                tree, git.commit_named(self._repository.top, revision.id)
            )
        return self._revisions[revision.id]

    def offer_to_lend(self, modules: Sequence[str]) -> None:
        """A benchmark that was written today can then measure last year's code."""
        copy = self.working_tree().tree.copy
        files = (Path(getattr(sys.modules[name], "__file__", None) or "") for name in modules)
        self._lendable = [file.relative_to(copy) for file in files if file.is_relative_to(copy)]

    def _lend_benchmarks(self, copy: Path, name: str) -> None:
        own = self.working_tree().tree.copy
        for file in self._lendable:
            # It may only have moved since, as into `src`.
            if any(
                (copy / place).exists() for place in (file, file.as_posix().removeprefix("src/"))
            ):
                continue
            if file.name == "__init__.py":
                shutil.copytree(own / file.parent, copy / file.parent, dirs_exist_ok=True)
            else:
                (copy / file.parent).mkdir(parents=True, exist_ok=True)
                shutil.copy(own / file, copy / file)
            if not self._said_lent:
                self._say(f"{name} has no {file.as_posix()}, so it gets the working tree's")
            self._said_lent = True

    def _new_folder(self) -> Path:
        return self._scratch / f"{next(self._numbers):04d}"

    def _built(self, name: str, copy: Path) -> Tree:
        top = self._repository.top
        here = copy / Path.cwd().resolve().relative_to(top)
        here.mkdir(parents=True, exist_ok=True)
        known = self._working.tree.installed if self._working else frozenset[str]()
        tree = isolation.surveyed(Tree(name, top, copy, here, known))
        if self._build is None:
            return tree
        self._say(f"Building {name}")
        copies.build(self._build, here, name, isolation.variables_for(tree))
        return isolation.surveyed(tree)
