"""A transformer that predicts the next byte of a text."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwsuites.convergence.sizes import Size
from hwsuites.convergence.workload import Workload
from hwsuites.convergence.workloads.text import loss_by_frequency, split_blocks, spread

_BYTES = 256
_LEAST_HEADS, _WIDEST_HEAD = 2, 64
_WINDOWS_PER_BLOCK = 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(_LEAST_HEADS, width // _WIDEST_HEAD)
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, future: Tensor | None) -> Tensor:
        projected = self.project(self.before_attention(x)).unflatten(-1, (3, self.heads, -1))
        heads = projected.permute(2, 0, 3, 1, 4)
        if future is None:
            query, key, value = heads
            attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            query, key, value = heads.flatten(1, 2)
            scores = torch.bmm(query * query.shape[-1] ** -0.5, key.mT)
            attended = torch.bmm(scores.masked_fill(future, -torch.inf).softmax(-1), value)
            attended = attended.unflatten(0, (-1, self.heads))
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.before_mlp(x))
        return result


class LanguageModel(nn.Module):
    """To be timed it has SDPA, as real models do.

    To be judged its attention is spelt out, because the fused kernels ignore the cuBLAS switches.
    """

    future: Tensor | None

    def __init__(self, width: int, layers: int, length: int, *, sdpa: bool = False) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        for table in (self.tokens.weight, self.positions):
            nn.init.normal_(table, std=width**-0.5)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, _BYTES)
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        self.register_buffer("future", None if sdpa else future)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            x = block(x, self.future)
        logits: Tensor = self.output(self.norm(x))
        return logits


def next_byte(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.long()
    logits = model(tokens[:, :-1]).flatten(0, 1)
    # A mean in fp16 first adds up in fp16, which a large batch overflows.
    return functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none").mean()


def transformer(size: Size, text: str) -> Workload:
    tokens = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    seen, unseen = split_blocks(tokens, _WINDOWS_PER_BLOCK * size.length + 1)
    train, held_out = (
        blocks.unfold(1, size.length + 1, size.length).flatten(0, 1) for blocks in (seen, unseen)
    )
    held_out = spread(held_out, size.held_out)
    return Workload(
        model=partial(LanguageModel, size.width, size.depth, size.length),
        loss=next_byte,
        train=[train],
        held_out=[held_out],
        batch_size=size.batch,
        steps=size.steps,
        lr=size.lr,
        trivial_loss=loss_by_frequency(seen, held_out[:, 1:], _BYTES),
    )
