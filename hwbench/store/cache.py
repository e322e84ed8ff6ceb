"""Keep what was worked out from files, in the user's cache folder. Any of it may be lost."""

import gzip
import os
import secrets
import zlib
from contextlib import suppress
from pathlib import Path

_MOST_MIB = 256
_SUFFIX = ".gz"


class Cache:
    """Its keys are digests of all that an entry depends on, so an entry is never out of date."""

    def __init__(self, name: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        # Without a home, that is a relative path.
        self._folder = Path(home, "hwbench", name) if Path(home).is_absolute() else None

    def get(self, key: str) -> bytes | None:
        """Give the entry as `packed` made it, or None if it is missing or damaged."""
        if self._folder:
            with suppress(OSError, EOFError, zlib.error):
                entry = (path := self._folder / (key + _SUFFIX)).read_bytes()
                if gzip.decompress(entry).startswith(key.encode()):
                    with suppress(OSError):
                        os.utime(path)
                    return entry
        return None

    def put(self, key: str, entry: bytes) -> None:
        if self._folder:
            with suppress(OSError):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = self._folder / f"draft-{secrets.token_hex(8)}{_SUFFIX}"
                draft.write_bytes(entry)
                draft.replace(self._folder / (key + _SUFFIX))

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest are within the limit."""
        room = _MOST_MIB << 20
        with suppress(OSError):
            files = self._folder.glob(f"*{_SUFFIX}") if self._folder else ()
            stats = {path: path.stat() for path in files}
            for path in sorted(stats, key=lambda path: stats[path].st_mtime, reverse=True):
                if (room := room - stats[path].st_size) < 0:
                    path.unlink(missing_ok=True)


def packed(key: str, content: bytes) -> bytes:
    """Make an entry, which holds its key and a checksum."""
    return gzip.compress(key.encode() + content, compresslevel=1, mtime=0)


def unpacked(key: str, entry: bytes) -> bytes:
    return gzip.decompress(entry)[len(key) :]
