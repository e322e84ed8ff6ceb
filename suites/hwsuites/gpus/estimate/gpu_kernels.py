"""Have fake tensors on a CPU take the attention and dropout kernels that CUDA would pick.

A CPU stores every attention score once there is dropout, and keeps dropout's masks as floats, so
its trace can take several times the memory of a GPU's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_WIDEST_FLASH_HEAD = 256


class GpuKernels(TorchFunctionMode):
    def __init__(self, *, has_flash: bool) -> None:
        super().__init__()
        self._has_flash = has_flash
        self.needed_flash = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            func = self._attention
        elif func is functional.dropout:
            func = _dropout
        return func(*args, **kwargs or {})

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if attn_mask is not None:
            attn_mask = attn_mask.to(dtype)
        is_grouped = query.shape[1] != key.shape[1]
        suits_flash = query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
        with torch.autocast("cpu", enabled=False):
            if self._has_flash and suits_flash and attn_mask is None and dtype.itemsize == 2:
                self.needed_flash |= is_grouped
                return torch.ops.aten._scaled_dot_product_flash_attention(
                    query, key, value, dropout_p, is_causal
                )[0]
            # The memory-efficient kernel takes neither fp64 nor fewer key heads than query heads.
            if is_grouped or dtype == torch.float64:
                with sdpa_kernel(SDPBackend.MATH):
                    return functional.scaled_dot_product_attention(
                        query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa
                    )
            if attn_mask is not None:
                attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
            return torch.ops.aten._scaled_dot_product_efficient_attention(
                query, key, value, attn_mask, True, dropout_p, is_causal
            )[0]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if training and p else input
