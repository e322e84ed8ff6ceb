"""Emulate a GPU's reduction modes on any device. It models their rounding, never their speed."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hwoptim.formats import format_of
from hwsuites.floats import DTYPES

__all__ = ["emulate"]

# The modes are about sums in 16 bits, so a narrower format does not belong here.
_HALVES = tuple(dtype for dtype in DTYPES.values() if format_of(dtype).bits == 16)
# A kernel's splits begin at multiples of its tile.
_TILE_K = 32
# A tensor core adds this many products to its accumulator with one rounding.
_STEP_K = 16

_aten: Any = torch.ops.aten
_PLAIN, _WITH_ADDEND = (_aten.mm, _aten.bmm), (_aten.addmm, _aten.baddbmm)


def emulate(mode: str, *, splits: int = 4) -> AbstractContextManager[object]:
    """Within this context, `mm`, `addmm`, `bmm` and `baddbmm` round as a GPU would in `mode`.

    That covers `linear`, `matmul`, `einsum`, autocast, and a backward pass that is started
    inside. Convolutions, fused attention and fused RNNs have kernels of their own.

    Args:
        mode: for fp16 and bf16, "strict" adds up in fp32 and rounds once; "reduced" rounds each
            partial sum of split-K to 16 bits; and "16-bit-accumulation" rounds the running sum
            after every 16 products. For fp32, "tf32" rounds the inputs to 11 bits.
        splits: the number of partial sums in "reduced". None is shorter than 32 terms.
    """
    if type(splits) is not int or splits < 1:
        raise ValueError(f"splits must be a whole number from 1 up, not {splits!r}")
    products: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "strict": _wide,
        "reduced": lambda a, b: _split(a, b, splits),
        "16-bit-accumulation": _narrow,
        "tf32": lambda a, b: _to_tf32(a) @ _to_tf32(b),
    }
    if mode not in products:
        raise ValueError(f"unknown mode {mode!r}: choose from {', '.join(products)}")
    return _Emulation(products[mode], (torch.float32,) if mode == "tf32" else _HALVES)


def _wide(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def _split(a: Tensor, b: Tensor, splits: int) -> Tensor:
    length = _TILE_K * math.ceil(a.shape[-1] / splits / _TILE_K)
    if length >= a.shape[-1]:
        return _wide(a, b)
    first, *others = map(_wide, a.split(length, -1), b.split(length, -2))
    return sum((part.to(a.dtype) for part in others), first.to(a.dtype).float())


def _narrow(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros(*a.shape[:-1], b.shape[-1])
    for left, right in zip(a.float().split(_STEP_K, -1), b.float().split(_STEP_K, -2), strict=True):
        total = (left @ right).add_(total).to(a.dtype)
    return total.float()


def _to_tf32(values: Tensor) -> Tensor:
    """To nearest with ties away from zero, as the hardware's conversion does."""
    rounded = ((values.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)


class _Emulation(TorchDispatchMode):
    """It sits below autograd and autocast, and so sees the products that they issue."""

    def __init__(
        self, product: Callable[[Tensor, Tensor], Tensor], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        super().__init__()
        self._product, self._dtypes = product, dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in (*_PLAIN, *_WITH_ADDEND) and self._covers(args):
            return self._multiply(*args[-2:], *args[:-2], **kwargs)
        if torch.is_inference_mode_enabled():
            # With autograd out of the way, `linear` and its like arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return func(*args, **kwargs)

    def _covers(self, args: tuple[Any, ...]) -> bool:
        """Operands that do not fit each other are left to torch, which has the right words."""
        a, b = args[-2:]
        return (
            all(isinstance(arg, Tensor) and arg.dtype == a.dtype for arg in args)
            and a.dtype in self._dtypes
            and a.dim() == b.dim() >= 2
            and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        )

    def _multiply(
        self,
        a: Tensor,
        b: Tensor,
        addend: Tensor | None = None,
        *,
        alpha: float = 1,
        beta: float = 1,
        out: Tensor | None = None,
    ) -> Tensor:
        total = self._product(a, b) * alpha
        if addend is not None and beta != 0:
            total += beta * addend.float()
        return total.to(a.dtype) if out is None else out.resize_(total.shape).copy_(total)
