"""Counts and lists, as a sentence has them."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], most: int) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def span_of(counts: Sequence[float]) -> str:
    """Such as "3" or "3–12"."""
    return "–".join(dict.fromkeys(f"{end(counts):,.0f}" for end in (min, max) if counts)) or "?"
