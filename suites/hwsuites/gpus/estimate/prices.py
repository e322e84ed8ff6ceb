"""Read `--price NAME=DOLLARS_PER_HOUR`, with a card's name as people type it."""

import math
import re
from collections.abc import Sequence

from hwbench.errors import InputError, blaming, near_miss, quote
from hwsuites.gpus.estimate.devices import Target

_BRANDS = {"nvidia", "geforce", "tesla", "gb", "gib"}


def parse_prices(arguments: Sequence[str], targets: Sequence[Target]) -> dict[str, float]:
    """Dollars an hour, by the name of the device."""
    prices: dict[str, float] = {}
    for argument in arguments:
        with blaming("--price", quote(argument)):
            name, _, amount = argument.rpartition("=")
            if not _words(name):
                raise InputError('write NAME=DOLLARS_PER_HOUR, as in "H100 SXM=2.50"')
            dollars = _dollars(amount)
            for target in _named(name, targets):
                if prices.setdefault(target.name, dollars) != dollars:
                    raise InputError(f"{target.name} has two prices: give it one")
    return prices


def _dollars(text: str) -> float:
    try:
        dollars = float(text.strip().removeprefix("$"))
    except ValueError:
        dollars = math.nan
    if not 0 < dollars < math.inf:
        raise InputError("the price must be a number of dollars an hour above 0, such as 2.50")
    return dollars


def _named(name: str, targets: Sequence[Target]) -> list[Target]:
    """Several only if they are the user's own cards of one model."""
    wanted = _words(name)
    spellings = {t.name: [_words(each) for each in (t.name, *t.aliases)] for t in targets}
    found = [t for t in targets if wanted in spellings[t.name]] or [
        t for t in targets if set(wanted) <= _sizes(t).union(*spellings[t.name])
    ]
    if not found:
        names = {" ".join(words[0]): each for each, words in spellings.items()}
        hint = near_miss(" ".join(wanted), names)
        raise InputError(f"no device is called {quote(name)}{hint} Known: {'; '.join(spellings)}")
    if len(found) > 1 and (found[0].is_host or len({t.aliases for t in found}) > 1):
        raise InputError(f"{quote(name)} could be any of these, so name one: {_names(found)}")
    return found


def _names(targets: Sequence[Target]) -> str:
    return "; ".join(target.name for target in targets)


def _sizes(target: Target) -> set[str]:
    """The gigabytes that it is sold with, which are a little more than it shows."""
    gib = target.memory_bytes / 2**30
    return {str(size) for size in range(math.ceil(gib), math.floor(gib * 1.07) + 1)}


def _words(name: str) -> list[str]:
    """ "a100-sxm4-80GB" and "A100 SXM 80 GB" have the same, and so do "rtx4090" and "RTX 4090"."""
    plain = re.sub(r"sxm[2-6](?!\d)", "sxm ", name.casefold())
    plain = re.sub(r"(rtx|gtx|sxm|pcie|nvl)", r" \1 ", plain)
    words = re.findall(r"[a-z]*\d+(?:s\b)?|[a-z]+", plain)
    return [word for word in words if word not in _BRANDS]
