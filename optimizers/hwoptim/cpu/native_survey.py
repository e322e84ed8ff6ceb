"""Survey tensors, on any device, through torch's stable C interface."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import int32, int64, types, uint64
from numba.extending import register_jitable

from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.memory import call_address, pointer_to, prefetch, zeroed_stack
from hwoptim.rule import GRAD, AddressTable, Rows

# A tensor object is Python's object header, which ends with the type, and then torch's handle.
_HANDLE_OFFSET = object.__basicsize__

_QUERIES = ("layout", "dtype", "device_type", "device_index", "dim", "sizes", "strides")
_SYMBOLS = (
    *(f"aoti_torch_get_{query}" for query in (*_QUERIES, "storage_size", "data_ptr")),
    # at::native::is_neg and is_conj, for lazy views, which the C interface does not show.
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZN2at6native7is_conjERKNS_6TensorE",
)
_LAYOUT, _DTYPE, _DEVICE_TYPE, _DEVICE_INDEX, _DIM, _SIZES, _STRIDES, _STORED, _DATA = range(9)
_IS_NEG, _IS_CONJ, _LIST_ITEM, _TENSOR, _PARAMETER, _STRIDED, _HANDLE = range(9, 16)

_LOOKAHEAD = 4


@register_jitable
def _mix(digest: Any, value: Any) -> Any:
    product = (digest ^ uint64(value)) * uint64(0x9E3779B97F4A7C15)
    return product ^ (product >> uint64(32))


@register_jitable
def _ask(api: Any, query: int, handle: int, answer: int, kind: Any) -> Any:
    call_address(api[query], (handle, answer))
    return pointer_to(kind, answer)[0]


@register_jitable
def _is_ordinary(api: Any, handle: int) -> bool:
    kind: int = pointer_to(int64, handle)[-1]
    return kind in (api[_TENSOR], api[_PARAMETER])


@register_jitable
def _traits(api: Any, handle: int, answer: int, row: int) -> Any:
    traits = _mix(uint64(1), _ask(api, _DTYPE, handle, answer, int32))
    dimensions = _ask(api, _DIM, handle, answer, int64)
    if dimensions:
        for query in (_SIZES, _STRIDES):
            values = pointer_to(int64, _ask(api, query, handle, answer, int64))
            for dimension in range(dimensions):
                traits = _mix(traits, values[dimension])
    if row <= GRAD:
        traits = _mix(traits, call_address(api[_IS_NEG], (handle,)) & 1)
        traits = _mix(traits, call_address(api[_IS_CONJ], (handle,)) & 1)
    if row == GRAD:
        # For the other rows, an unchanged address vouches for these.
        traits = _mix(traits, _ask(api, _DEVICE_TYPE, handle, answer, int32))
        traits = _mix(traits, _ask(api, _DEVICE_INDEX, handle, answer, int32))
        traits = _mix(traits, _ask(api, _STORED, handle, answer, int64) > 0)
    return traits


def _survey(api: Any, rows: int, row_count: int, columns: int, out: Any) -> None:
    total = row_count * columns
    for row in range(row_count):
        tensors = call_address(api[_LIST_ITEM], (rows, row))
        for column in range(columns):
            handle = call_address(api[_LIST_ITEM], (tensors, column)) + api[_HANDLE]
            out[row * columns + column] = handle

    answer = zeroed_stack(8)
    digest = uint64(columns)
    for row in range(row_count):
        for index in range(row * columns, (row + 1) * columns):
            if index + _LOOKAHEAD < total and _is_ordinary(api, out[index + _LOOKAHEAD]):
                later = pointer_to(int64, out[index + _LOOKAHEAD])[0]
                for offset in range(0, 256, 64):
                    prefetch(later + offset)
            handle, out[index] = out[index], 0
            if (
                _is_ordinary(api, handle)
                and _ask(api, _LAYOUT, handle, answer, int32) == api[_STRIDED]
            ):
                digest = _mix(digest, _traits(api, handle, answer, row))
                out[index] = _ask(api, _DATA, handle, answer, int64)
            digest = _mix(digest, 0 if row == GRAD else out[index])
    out[total] = int64(digest)


@cache
def native_survey() -> Callable[[Rows], tuple[AddressTable, int]] | None:
    """The survey, or None if this torch hides its C interface or lays tensors out otherwise."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = [getattr(library, symbol, None) for symbol in _SYMBOLS]
    probe = torch.empty(0, device="cpu")
    seen = (ctypes.c_int64 * 2).from_address(id(probe) + _HANDLE_OFFSET - 8)
    if None in functions or list(seen) != [id(torch.Tensor), probe._cdata]:
        return None

    functions.append(ctypes.pythonapi.PyList_GetItem)
    fields = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]  # type: ignore[arg-type]
    fields += [id(torch.Tensor), id(torch.nn.Parameter)]
    fields += [library.aoti_torch_layout_strided(), _HANDLE_OFFSET]
    api = (ctypes.c_int64 * len(fields))(*fields)

    words = types.CPointer(int64)
    compiled = compile_callback(_survey, types.void(words, int64, int64, int64, words))
    # PYFUNCTYPE keeps the GIL, so no other thread can free a tensor meanwhile.
    arguments = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
    call = ctypes.PYFUNCTYPE(None, *arguments)(compiled.address)

    def survey(rows: Rows) -> tuple[AddressTable, int]:
        shape = len(rows), len(rows[0])
        out = np.empty(shape[0] * shape[1] + 1, np.int64)
        call(api, rows, *shape, out.ctypes.data)
        return out[:-1].reshape(shape), int(out[-1])

    return survey
