"""Run files get published, so they name no folder, login, query, host or user."""

import hashlib
import os
import platform
import re
from functools import lru_cache
from pathlib import Path

from hwbench.store.locations import without_folders, without_secrets

_LONGEST_REASON = 400
# A selection may leave it out, with the hash.
FINGERPRINT_MARK = "@"
_FINGERPRINT = re.compile(rf"{FINGERPRINT_MARK}[0-9a-f]{{6}}$")
# They cut a path only up to its first folder with several spaces.
_LEFT_BY_OLDER_IMPORTS = re.compile(r"[^/\\ ]+ [^/\\ ]+ .*[/\\]")


def scrub(text: str, *, is_a_name: bool = False) -> str:
    """One line of bounded length, in which each path is cut down to its file's name."""
    lines = without_secrets(text)[: 8 * _LONGEST_REASON].splitlines()
    kept = (without_folders(line, is_a_name=is_a_name) for line in lines)
    text = " ".join(word for line in kept for word in line.split())
    user = os.environ.get("USER") or os.environ.get("USERNAME") or ""
    for name, stand_in in ((platform.node(), "<host>"), (user, "<user>")):
        # "root" identifies nobody, and is a word in messages about square roots.
        if name and name != "root":
            text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    return text[:_LONGEST_REASON]


def public_part(name: str) -> str:
    """What may be stored of a test's id or of an axis' value. It is the same on every machine."""
    return without_folders(without_secrets(name), is_a_name=True)


@lru_cache(maxsize=1 << 16)
def public_name(name: str) -> str:
    """The name, or its public part with a hash that keeps it apart from those of other folders."""
    own = without_fingerprint(name)
    if own != name and (left := _LEFT_BY_OLDER_IMPORTS.match(own)):
        return name[left.end() :]
    return name if (part := public_part(own)) == own else fingerprinted(part, name)


def selectable_name(path: Path) -> str:
    """A file's name, without what `--select` or a shell would split it at."""
    return re.sub(r"[^\w.+-]", "_", path.name)


def fingerprinted(name: str, content: str) -> str:
    digest = hashlib.sha256(content.encode(errors="backslashreplace")).hexdigest()
    return name + FINGERPRINT_MARK + digest[:6]


def without_fingerprint(name: str) -> str:
    return _FINGERPRINT.sub("", name)


def anonymous_id(identity: str) -> str:
    """Tells a card or a host from the others, without naming it."""
    return hashlib.sha256(f"hwbench {identity}".encode()).hexdigest()[:12]
