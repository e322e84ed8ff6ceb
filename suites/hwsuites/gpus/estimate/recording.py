"""List the operations that torch would dispatch on a GPU, with the work that each does.

A CPU stores every attention score once there is dropout, and keeps dropout's masks as floats, so
its trace can take several times the memory of a GPU's.
"""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hwsuites.gemm.shapes import Shape
from hwsuites.gpus.estimate.step import Operation, Work

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_RANDOM = {"bernoulli", "bernoulli_"}
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These read no more of their first argument than they write.
_LOOK_UPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "nll_loss_backward"}
_ALIGNMENT = 16
# Where every fake tensor of a trace lies.
_CPU = torch.device("cpu")
_WIDEST_FLASH_HEAD = 256


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[Operation] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            # Two calls in three ask this, and each would pass through every mode below.
            return _CPU
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.namespace != "prim":
            self.operations[_describe(func, args, kwargs, result)] += 1
        return result


def _describe(func: Any, args: Any, kwargs: Any, result: Any) -> Operation:
    name = func.overloadpacket.__name__
    if func.is_view or name in _FREE or not (outputs := _tensors(result)):
        return Operation(Work.NOTHING)
    inputs = _tensors((args, kwargs))
    read = [] if name in _FILLS else inputs[1:] if name in _LOOK_UPS else inputs
    stream = Operation(
        Work.RANDOM if name in _RANDOM else Work.STREAM,
        bytes_moved=sum(map(_distinct_bytes, [*read, *outputs])),
        new_bytes=0 if func._schema.is_mutable else max(map(_distinct_bytes, outputs)),
        elements=outputs[0].numel(),
        is_narrow=outputs[0].element_size() < 4,
    )
    if name.startswith("_scaled_dot_product"):
        return _attention(stream, func, args, kwargs, inputs)
    if name == "_grouped_mm":
        return _experts(stream, args[0], args[1], outputs[0])
    if (count_flops := flop_counter.flop_registry.get(func.overloadpacket)) is None:
        return stream
    product = stream._replace(work=Work.PRODUCT, flops=count_flops(*args, **kwargs, out_val=result))
    if name not in _PRODUCTS:
        return product
    left, right = inputs[-2:]
    *batch, m, k = left.shape
    return product._replace(
        shape=Shape(m, right.shape[-1], k, *batch),
        is_aligned=all(map(_is_aligned, (left, right, result))),
    )


def _attention(
    stream: Operation, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]
) -> Operation:
    """torch's counter lacks the CPU's kernel, and counts the scores that a causal one skips."""
    is_backward = "backward" in func.name()
    query, key, value = inputs[1:4] if is_backward else inputs[:3]
    scores = query.shape[:-1].numel() * key.shape[-2]
    wide, values_wide = query.shape[-1], value.shape[-1]
    # The backward pass forms the scores again, and then four gradients.
    flops = 2 * scores * (3 * wide + 2 * values_wide if is_backward else wide + values_wide)
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    share = 2 if named.get("is_causal") else 1
    return stream._replace(work=Work.ATTENTION, flops=flops // share, elements=scores // share)


def _experts(stream: Operation, left: Tensor, right: Tensor, result: Tensor) -> Operation:
    """A product for each expert, with the tokens shared evenly among them."""
    experts = next((t.shape[0] for t in (left, right, result) if t.dim() == 3), 1)
    (m, k), n = left.shape[-2:], right.shape[-1]
    flops = 2 * m * n * k * (experts if left.dim() == right.dim() == 3 else 1)
    if result.dim() == 3:
        shape = Shape(m, n, math.ceil(k / experts), experts)
    else:
        shape = Shape(math.ceil(m / experts), n, k, experts)
    return stream._replace(work=Work.PRODUCT, flops=flops, shape=shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _is_aligned(matrix: Tensor) -> bool:
    return max(matrix.stride()[-2:]) * matrix.element_size() % _ALIGNMENT == 0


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
