"""Write a file whole or not at all, and recognise what git leaves in place of one."""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hwbench.errors import InputError

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?\s*version https://git-lfs\.github\.com/spec/")
_CONFLICT = re.compile(rb"^(\xef\xbb\xbf)?(<{7}|>{7})( |\r?$)", re.MULTILINE)


def write_whole(path: Path, content: bytes) -> None:
    """If this fails, a file that was there stays as it was."""
    with naming(path):
        if path.exists() and not path.is_file():
            # A pipe or a device cannot be replaced.
            with suppress(BrokenPipeError):
                path.write_bytes(content)
            return
        target = path.resolve()
        draft = target.with_name(f".hwbench-{secrets.token_hex(4)}.tmp")
        try:
            append_durably(draft, content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def append_durably(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def tells_of_a_full_disk(text: str) -> bool:
    """Whether an error's text, ours or another program's, has the system's words for that."""
    return any(os.strerror(number) in text for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def explained(error: OSError) -> str:
    """Name the path at fault, the cause and the fix. In a copy, a full disk is the target's."""
    cause = error.strerror or str(error)
    if not tells_of_a_full_disk(cause):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{cause}. Check the path and its permissions"
    if not (target := error.filename2 or error.filename):
        return f"{cause}. Free some space in --out, or in the temporary folder (TMPDIR)"
    full = f"The folder {Path(target).parent}" if Path(target).parent.name else "Its disk"
    return f"{target}: {cause}. {full} is full: free some space there, or choose another"


def refuse_lfs_pointer(content: bytes, name: object = "it") -> None:
    if _LFS_POINTER.match(content):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`")


def refuse_git_leftovers(content: bytes, path: Path) -> None:
    """Call this before blaming the format of a file that does not parse."""
    refuse_lfs_pointer(content, path)
    if marker := _CONFLICT.search(content):
        line = content.count(b"\n", 0, marker.start()) + 1
        raise InputError(
            f"{path}, line {line}: has git's conflict markers. Keep one side, and delete them"
        )
