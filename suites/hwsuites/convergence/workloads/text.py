"""Real text that every Python installation has, and its division into training and held-out."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from hwbench.errors import UnavailableError

_HELD_OUT_EVERY = 10


def python_text(*, large: bool) -> str:
    """The language reference; for a large model, the standard library's modules as well."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UnavailableError("this Python lacks pydoc_data: install all of its library") from None
    texts = [topics[name] for name in sorted(topics)]
    if large:
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        texts += [module.read_text(encoding="utf-8", errors="replace") for module in modules]
    # Topics repeat each other's sections, which would put held-out text into training.
    return "\n\n".join(dict.fromkeys(part for text in texts for part in text.split("\n\n")))


def split_blocks(tokens: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Rows of `block` tokens: nine in ten to train on, and the tenth held out."""
    blocks = tokens[: len(tokens) // block * block].view(-1, block)
    held = torch.arange(len(blocks)) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
    return blocks[~held], blocks[held]


def spread(rows: Tensor, most: int) -> Tensor:
    """At most that many rows, from all over."""
    return rows[torch.linspace(0, len(rows) - 1, min(most, len(rows)), dtype=torch.float64).long()]


def loss_by_frequency(seen: Tensor, unseen: Tensor, kinds: int) -> float:
    """Nats per token of `unseen`, for one who only knows how often each kind is in `seen`."""
    counts = seen.flatten().bincount(minlength=kinds).double() + 1
    return float(-(counts / counts.sum()).log()[unseen.long()].mean())
