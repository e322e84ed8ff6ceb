"""Tell the pages and figures that hwbench wrote from a user's files of the same names.

Each carries a seal with a digest of the rest, so one that the user has edited is theirs too.
"""

import hashlib
import os
import struct
import warnings
import zlib
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path

from hwbench.store.files import write_whole

_SEAL = b"hwbench-sha256"
_PNG_END_BYTES = 12
_LARGEST_MIB = 256
# What a page or an SVG from before the seals begins with, holds and ends with. That id is a tick's,
# hashed with hwbench's salt. Nothing tells an older PNG or PDF from any other of matplotlib's.
_UNSEALED = (
    (b"<!doctype html>\n", b'<script type="module">import "hwdash/main.js";', b"</html>"),
    (b'<?xml version="1.0" encoding="utf-8" standalone="no"?>', b'id="m58ca165e1d"', b"</svg>\n"),
)


def sealed(content: bytes) -> bytes:
    """Add the seal to a PNG, a PDF, an SVG or a page, where programs that show it pass it over."""
    digest = hashlib.sha256(content).hexdigest().encode()
    if content.startswith(b"\x89PNG"):
        text = b"%s\0%s" % (_SEAL, digest)
        checksum = zlib.crc32(b"tEXt" + text)
        seal = struct.pack(f">I4s{len(text)}sI", len(text), b"tEXt", text, checksum)
    else:
        comment = b"%% %s %s\n" if content.startswith(b"%PDF") else b"<!-- %s %s -->\n"
        seal = comment % (_SEAL, digest)
    place = _end_of_seal(content)
    return content[:place] + seal + content[place:]


def _end_of_seal(content: bytes) -> int:
    """A PNG and a PDF must keep their own endings."""
    if content.startswith(b"\x89PNG"):
        return len(content) - _PNG_END_BYTES
    return content.rfind(b"startxref") if content.startswith(b"%PDF") else len(content)


def is_ours(path: Path) -> bool:
    """Whether it is a page or a figure as hwbench wrote it."""
    content = _content_of(path)
    if _SEAL not in content:
        return any(
            content.startswith(first) and mark in content and content.endswith(last)
            for first, mark, last in _UNSEALED
        )
    end, length = _end_of_seal(content), len(sealed(content)) - len(content)
    return sealed(content[: end - length] + content[end:]) == content


def _content_of(path: Path) -> bytes:
    return path.read_bytes() if path.stat().st_size <= _LARGEST_MIB << 20 else b""


def own_name(path: Path, may_replace: Callable[[Path], bool] = is_ours) -> Path:
    """The path, or if something of the user's is there, NAME.hwbench.SUFFIX or a later one."""

    def is_free(own: Path) -> bool:
        is_readable = os.access(own, os.R_OK) and own.is_file()
        return may_replace(own) if is_readable else not os.path.lexists(own)

    endings = chain(["", ".hwbench"], (f".hwbench-{number}" for number in count(2)))
    return next(filter(is_free, (path.with_stem(path.stem + ending) for ending in endings)))


def write_own(path: Path, content: bytes) -> Path:
    """Write a page or a figure whose name hwbench has chosen. Returns where it went."""
    own = own_name(path, lambda there: is_ours(there) or _content_of(there) == content)
    if own != path:
        warnings.warn(
            f"{path} stays, as it may be yours, and the new one is {own.name}. Delete it to have "
            "it replaced",
            stacklevel=2,
        )
    write_whole(own, sealed(content))
    return own
