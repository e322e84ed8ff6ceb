"""Which tensors a kernel can walk as flat memory."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

from hwoptim.formats import FORMATS, format_of

DTYPES = tuple(getattr(torch, each.torch_name) for each in FORMATS.values())
NARROW_DTYPES = tuple(dtype for dtype in DTYPES if format_of(dtype).is_narrow)
_ELEMENT_DTYPES = {dtype: format_of(dtype).torch_name for dtype in DTYPES} | {
    torch.complex128: "float64",
    torch.complex64: "float32",
    torch.complex32: "float16",
}
_NARROW = {dtype for dtype, name in _ELEMENT_DTYPES.items() if format_of(name).is_narrow}
_STREAM_DTYPES = _ELEMENT_DTYPES | {torch.int8: "int8", torch.uint8: "uint8"}


def has_address(tensor: Tensor) -> bool:
    """Whether it is a float in memory. A DTensor, or autograd's lazy zero, reports address 0."""
    return is_stream(tensor) and tensor.dtype in _ELEMENT_DTYPES


def is_stream(tensor: Tensor) -> bool:
    """`has_address`, for state too, which may be bytes."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.dtype in _STREAM_DTYPES
        and not (tensor.is_nested or tensor._is_zerotensor())
        and not (torch._is_functional_tensor(tensor) or is_functorch_wrapped_tensor(tensor))
    )


def element_dtype(tensor: Tensor) -> str:
    """Name its dtype for a kernel, which takes a complex tensor as twice as many real elements."""
    return _STREAM_DTYPES[tensor.dtype]


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _NARROW


def element_count(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a gap-free tensor with this one's shape and order of dimensions."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def walking_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Its dimensions, from the outermost in memory. None stands for the usual, row-major order."""
    strides = dense_strides(tensor)
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    long_ones = [dim for dim in order if tensor.shape[dim] > 1]
    return None if long_ones == sorted(long_ones) else tuple(order)


def is_flat(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether the tensor's memory holds its values, in the order that `strides` gives."""
    if tensor.is_neg() or tensor.is_conj():
        return False
    return tensor.stride() == strides or all(
        size == 1 or stride == wanted
        for size, stride, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    )


def span(tensor: Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor)


def overlapping(spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Mark each range of addresses that meets another."""
    starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
    order = np.argsort(starts, kind="stable")
    starts, stops = starts[order], stops[order]
    marked = np.zeros(len(spans), np.bool_)
    marked[order[1:]] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    marked[order[:-1]] |= stops[:-1] > starts[1:]
    return marked


def extent(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def require_match(name: str, tensor: Tensor, param: Tensor, device: torch.device) -> None:
    """Raise unless `tensor` has one element, on `device`, for each of the parameter's."""
    wanted = (param.shape, device, param.is_complex())
    if (tensor.shape, tensor.device, tensor.is_complex()) != wanted:
        raise RuntimeError(
            f"The {name} is {_describe(tensor)}, but its parameter is {_describe(param)}. "
            "Load a checkpoint of this model, and move the state when you move the model."
        )
    require_storage(name, tensor)


def require_storage(name: str, tensor: Tensor) -> None:
    if is_stream(tensor) and not tensor.is_meta and is_freed(tensor):
        raise RuntimeError(f"The {name}'s storage has been freed: restore it before step()")


def is_freed(tensor: Tensor) -> bool:
    needed = tensor.storage_offset() * tensor.itemsize + extent(tensor)
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() < needed


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {tensor.dtype} on {tensor.device}"
