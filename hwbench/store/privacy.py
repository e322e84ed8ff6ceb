"""Run files get published, so they name no path, host or user."""

import hashlib
import os
import platform
import re

_LONGEST_REASON = 400
FOLDERS = re.compile(
    r"""(?<![\w.)\]])(?:[A-Za-z]:|~)?[/\\](?:[^\s/\\'":]+(?: [^\s/\\'":]+)?[/\\])+"""
)
# The folders that can name a user. Any other slash in a test's id may be part of a URL or a tag.
PERSONAL_FOLDERS = re.compile(
    r"""(?<![\w.)\]/<])(?:[A-Z]:|~|/(?:root|tmp|var/folders|(?:home|Users)/[^/\s]+))[/\\]+"""
    r"""(?:[^\s/\\'":]+(?: [^\s/\\'":]+)?[/\\]+)*"""
)


def scrub(text: str, folders: re.Pattern[str] = FOLDERS) -> str:
    """One line of bounded length, in which each absolute path is cut down to its last part."""
    text = folders.sub("", " ".join(text[: 8 * _LONGEST_REASON].split()))
    user = os.environ.get("USER") or os.environ.get("USERNAME") or ""
    for name, stand_in in ((platform.node(), "<host>"), (user, "<user>")):
        # "root" identifies nobody, and is a word in messages about square roots.
        if name and name != "root":
            text = re.sub(rf"\b{re.escape(name)}\b", stand_in, text)
    return text[:_LONGEST_REASON]


def anonymous_id(identity: str) -> str:
    """Tells a card or a host from the others, without naming it."""
    return hashlib.sha256(f"hwbench {identity}".encode()).hexdigest()[:12]
