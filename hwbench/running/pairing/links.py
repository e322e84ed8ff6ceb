"""Redirect a copy's symbolic links, so that nothing outside it can be written through them.

A link into the working tree gets the same place in the copy. What any other link leads to is copied
along, since nothing tells a folder that a build reads from one that it empties.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

from hwbench.running.pairing.repository import GitError, git

MAX_LINKED_MIB = 1024
# What a file counts as at least, so that a million tiny ones are over the limit too.
_LEAST_FILE_BYTES = 8 << 10
# A folder with one of these knows its own absolute path, and a copy would work on the original.
_MARKS_OF_A_FIXED_PLACE = ("pyvenv.cfg", "CMakeCache.txt")


def confine_links(top: Path, copy: Path) -> set[Path]:
    """Redirect the links in a copy of `top`. Returns what was too large to be copied along."""
    links = _Links(top, copy)
    for link in [path for path in _walk(copy) if path.is_symlink()]:
        text = link.readlink()
        # After a name, which may be a link itself, `..` can lead anywhere.
        if _tidied(text) != text or not _tidied(link.parent / text).is_relative_to(copy):
            link.unlink()
            links.make(link, top / link.parent.relative_to(copy) / text)
    return links.copy_destinations()


def endless(folder: str, names: list[str]) -> list[str]:
    """Pick the links that `copytree` cannot follow to an end: they dangle, or lead back up."""
    above = {_real(own) for own in (Path(folder), *Path(folder).parents)}
    ends = {name: _real(Path(folder, name)) for name in names}
    return [
        name for name, end in ends.items() if end in above or not (end.is_file() or end.is_dir())
    ]


class _Links:
    """The redirected links of one copy."""

    def __init__(self, top: Path, copy: Path) -> None:
        self._top, self._copy = top, copy
        self._destinations: list[Path] = []
        self._room = MAX_LINKED_MIB << 20

    def make(self, place: Path, destination: Path) -> None:
        """Make a link at `place` that stands for one to `destination`."""
        real, spelt = _real(destination), _tidied(destination)
        if spelt.is_relative_to(self._top) and _real(spelt) == real:
            # Any further link is left for the copy to follow, as a revision's may differ.
            real = spelt
        if not real.is_relative_to(self._top) and _cannot_be_changed(real):
            place.symlink_to(real)
        else:
            place.symlink_to(os.path.relpath(self._counterpart(real), place.parent))
            self._destinations.append(real)

    def copy_destinations(self) -> set[Path]:
        """Give the links something to lead to. Returns the destinations that did not fit."""
        too_large, copied = set[Path](), set[Path]()
        # The list grows by the links that are copied.
        for source in self._destinations:
            if source in too_large or source in copied:
                continue
            if (entries := self._within_the_limit(self._wanted_of(source))) is None:
                too_large.add(source)
                entries = [source] if source.is_dir() else []
            # Even a link that dangles can be written through.
            self._counterpart(source).parent.resolve().mkdir(parents=True, exist_ok=True)
            for entry in entries:
                # Other programs may be at work there, and some files are not ours to read.
                with suppress(FileNotFoundError, PermissionError):
                    self._copy_entry(entry)
            copied.update(entries)
        return too_large

    def _wanted_of(self, source: Path) -> Iterator[Path]:
        is_in_the_tree = source.is_relative_to(self._top)
        if is_in_the_tree and not self._is_ignored(source):
            yield from filter(os.path.isdir, [source])
            return
        for entry in _walk(source, self._top, _MARKS_OF_A_FIXED_PLACE):
            # What was built in the working tree would put the same code on both sides.
            if not (is_in_the_tree and _is_code(entry)):
                yield entry

    def _within_the_limit(self, entries: Iterator[Path]) -> list[Path] | None:
        taken, room = [], self._room
        for entry in entries:
            with suppress(OSError):
                room -= max(entry.lstat().st_size, _LEAST_FILE_BYTES)
            if room < 0:
                return None
            taken.append(entry)
        self._room = room
        return taken

    def _copy_entry(self, source: Path) -> None:
        place = self._counterpart(source)
        if os.path.lexists(place) or _real(place.parent) != place.parent:
            return
        if source.is_symlink():
            self.make(place, source.parent / source.readlink())
        elif source.is_dir():
            place.mkdir()
        elif source.is_file():
            shutil.copy2(source, place)

    def _counterpart(self, path: Path) -> Path:
        if path.is_relative_to(self._top):
            return self._copy / path.relative_to(self._top)
        return self._copy / ".git" / "linked" / path.relative_to(path.anchor)

    def _is_ignored(self, path: Path) -> bool:
        with suppress(GitError):
            return bool(git(self._top, "check-ignore", "--", str(path)))
        return False


def _walk(start: Path, without: Path | None = None, marks: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yield `start` and all below it but git's files, following no link.

    A folder that holds one of the `marks` counts as empty.
    """
    if not os.path.lexists(start):
        return
    yield start
    for folder, folders, files in () if start.is_symlink() else os.walk(start):
        names = () if set(marks) & set(files) else sorted({*folders, *files} - {".git"})
        entries = [entry for name in names if (entry := Path(folder, name)) != without]
        folders[:] = sorted({entry.name for entry in entries} & {*folders})
        yield from entries


def _cannot_be_changed(real: Path) -> bool:
    """Whether a link to it is harmless, as one to /dev/null or to a cluster's data set is."""
    if sys.platform == "win32" or not os.access(real, os.R_OK):
        return False
    is_mounted_read_only = os.statvfs(real).f_flag & os.ST_RDONLY

    def is_safe(entry: Path) -> bool:
        # An owner can change a file's permissions, and some builds do.
        is_open = os.access(entry, os.W_OK) or entry.lstat().st_uid == os.getuid()
        return bool(is_mounted_read_only or not is_open) and _real(entry).is_relative_to(real)

    return real.is_char_device() or all(map(is_safe, _walk(real)))


def _is_code(path: Path) -> bool:
    return path.is_file() and (path.suffix in all_suffixes() or os.access(path, os.X_OK))


def _tidied(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _real(path: Path) -> Path:
    """Resolve a path. Unlike `Path.resolve`, this takes a loop of links too."""
    return Path(os.path.realpath(path))
