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
from hwoptim.cpu.memory import address_of, call_address, pointer_to, prefetch, zeroed_stack
from hwoptim.rule import GRAD, AddressTable, GroupTensors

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
_IS_NEG, _IS_CONJ, _LIST_ITEM, _DICT_ITEM, _TENSOR, _PARAMETER, _STRIDED, _HANDLE = range(9, 17)

_LOOKAHEAD = 4
_TENSOR_IMPL_BYTES, _STORAGE_WORD = 256, 2
_SMALL_DICT_BYTES, _DICT_KEYS_WORD = 128, 4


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
    kind = pointer_to(int64, handle)[-1] if handle else 0
    return bool(kind == api[_TENSOR] or kind == api[_PARAMETER])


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


@register_jitable
def _prefetch_tensors(api: Any, handles: Any, index: int) -> None:
    """Cache misses are most of the cost: fetch objects, their tensors, and then their storages.

    These are only hints, so a wrong guess at torch's layout is harmless.
    """
    prefetch(handles[index + 3 * _LOOKAHEAD])
    if _is_ordinary(api, handles[index + 2 * _LOOKAHEAD]):
        for offset in range(0, _TENSOR_IMPL_BYTES, 64):
            prefetch(pointer_to(int64, handles[index + 2 * _LOOKAHEAD])[0] + offset)
    if _is_ordinary(api, handles[index + _LOOKAHEAD]):
        tensor = pointer_to(int64, handles[index + _LOOKAHEAD])[0]
        storage = pointer_to(int64, tensor)[_STORAGE_WORD]
        prefetch(storage)
        prefetch(storage + 64)


@register_jitable
def _gather_handles(api: Any, lists: Any, rows: int, columns: int, out: Any) -> None:
    params, grads, states, keys = lists
    for column in range(columns):
        state = call_address(api[_LIST_ITEM], (states, column))
        prefetch(state)
        out[column] = state
    for column in range(columns):
        state = out[column]
        if column + _LOOKAHEAD < columns:
            for offset in range(0, _SMALL_DICT_BYTES, 64):
                prefetch(pointer_to(int64, out[column + _LOOKAHEAD])[_DICT_KEYS_WORD] + offset)
        for row in range(rows):
            if row <= GRAD:
                tensor = call_address(api[_LIST_ITEM], (grads if row == GRAD else params, column))
            else:
                key = call_address(api[_LIST_ITEM], (keys, row - GRAD - 1))
                tensor = call_address(api[_DICT_ITEM], (state, key))
            out[row * columns + column] = tensor + api[_HANDLE] if tensor else 0


def _survey(
    api: Any, params: int, grads: int, states: int, keys: int, rows: int, columns: int, out: Any
) -> None:
    """Fill `out` with the address table, followed by the fingerprint."""
    _gather_handles(api, (params, grads, states, keys), rows, columns, out)
    answer = zeroed_stack(8)
    digest = uint64(columns)
    for row in range(rows):
        for index in range(row * columns, (row + 1) * columns):
            if index + 3 * _LOOKAHEAD < rows * columns:
                _prefetch_tensors(api, out, index)
            handle, out[index] = out[index], 0
            ordinary = _is_ordinary(api, handle)
            if ordinary and _ask(api, _LAYOUT, handle, answer, int32) == api[_STRIDED]:
                digest = _mix(digest, _traits(api, handle, answer, row))
                out[index] = _ask(api, _DATA, handle, answer, int64)
            digest = _mix(digest + uint64(1), 0 if row == GRAD else out[index])
    out[rows * columns] = int64(digest)


@cache
def native_survey() -> Callable[[GroupTensors], tuple[AddressTable, int]] | None:
    """The survey, or None if this torch hides its C interface or lays tensors out otherwise."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, symbol, None) for symbol in _SYMBOLS]
    probe = torch.empty(0, device="cpu")
    seen = (ctypes.c_int64 * 2).from_address(id(probe) + _HANDLE_OFFSET - 8)
    if None in functions or list(seen) != [id(torch.Tensor), probe._cdata]:
        return None

    functions += [ctypes.pythonapi.PyList_GetItem, ctypes.pythonapi.PyDict_GetItem]
    fields: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    fields += [id(torch.Tensor), id(torch.nn.Parameter)]
    fields += [library.aoti_torch_layout_strided(), _HANDLE_OFFSET]
    api = (ctypes.c_int64 * len(fields))(*fields)

    words = types.CPointer(int64)
    compiled = compile_callback(_survey, types.void(words, *[int64] * 6, words))
    # PYFUNCTYPE keeps the GIL, so no other thread can free a tensor meanwhile.
    arguments: list[Any] = [
        ctypes.c_void_p,
        *[ctypes.py_object] * 4,
        *[ctypes.c_int64] * 2,
        ctypes.c_void_p,
    ]
    call = ctypes.PYFUNCTYPE(None, *arguments)(compiled.address)

    def survey(tensors: GroupTensors) -> tuple[AddressTable, int]:
        rows, columns = 2 + len(tensors.keys), len(tensors.params)
        out = np.empty(rows * columns + 1, np.int64)
        call(api, *tensors, rows, columns, address_of(out))
        return out[:-1].reshape(rows, columns), out.item(-1)

    return survey
