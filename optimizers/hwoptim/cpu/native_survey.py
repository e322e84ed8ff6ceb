"""Survey tensors, on any device, by calling torch's library from compiled code."""

import ctypes
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from numba import carray, int32, int64, types, uint64
from numba.extending import register_jitable

from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.memory import address_of, call_address, pointer_to, prefetch, zeroed_stack
from hwoptim.rule import GRAD, PARAM, AddressTable, GroupTensors

# torch's functions take a handle: the address of a pointer to the tensor. A Python tensor is the
# object header, which ends with its type, and then such a pointer.
_HANDLE_OFFSET = object.__basicsize__

_TORCH_SYMBOLS = {
    # The stable C interface.
    "DEFINED": "aoti_torch_is_defined",
    "LAYOUT": "aoti_torch_get_layout",
    "DTYPE": "aoti_torch_get_dtype",
    "DEVICE_TYPE": "aoti_torch_get_device_type",
    "DEVICE_INDEX": "aoti_torch_get_device_index",
    "DIM": "aoti_torch_get_dim",
    "SIZES": "aoti_torch_get_sizes",
    "STRIDES": "aoti_torch_get_strides",
    "STORAGE_SIZE": "aoti_torch_get_storage_size",
    "DATA": "aoti_torch_get_data_ptr",
    # What that lacks, from the C++ interface. None of these throws.
    "GRAD": "_ZNK3c1010TensorImpl4gradEv",
    "IS_NEG": "_ZN2at6native6is_negERKNS_6TensorE",
    "IS_CONJ": "_ZN2at6native7is_conjERKNS_6TensorE",
}
_PYTHON_SYMBOLS = {
    "LIST_ITEM": "PyList_GetItem",
    "DICT_ITEM": "PyDict_GetItem",
    "HASHED_ITEM": "_PyDict_GetItem_KnownHash",
}
# Positions in the array that gives compiled code this process's addresses.
_Api = cast(Any, IntEnum)(
    "_Api", [*_TORCH_SYMBOLS, *_PYTHON_SYMBOLS, "TENSOR", "PARAMETER", "STRIDED"], start=0
)

# Cache misses are most of the cost. The offsets only steer prefetches: a wrong one is harmless.
_AHEAD = 4
_TENSOR_BYTES, _STORAGE_WORD = 256, 2
_SMALL_DICT_BYTES, _DICT_KEYS_WORD = 128, 4


@register_jitable
def _mix(digest: Any, value: Any) -> Any:
    product = (digest ^ uint64(value)) * uint64(0x9E3779B97F4A7C15) + uint64(1)
    return product ^ (product >> uint64(32))


@register_jitable
def _call(api: Any, function: Any, arguments: Any) -> Any:
    return call_address(api[function.value], arguments)


@register_jitable
def _ask(api: Any, query: Any, handle: int, answer: int, kind: Any) -> Any:
    pointer_to(int64, answer)[0] = 0
    _call(api, query, (handle, answer))
    return pointer_to(kind, answer)[0]


@register_jitable
def _handle(api: Any, item: int) -> int:
    """0 for a missing object, a subclass, or anything else that is no ordinary tensor."""
    handle = item + _HANDLE_OFFSET
    kind = pointer_to(int64, handle)[-1] if item else 0
    return handle if kind == api[_Api.TENSOR.value] or kind == api[_Api.PARAMETER.value] else 0


@register_jitable
def _prefetch_behind(holder: int, word: int, size: int) -> None:
    if holder:
        for offset in range(0, size, 64):
            prefetch(pointer_to(int64, holder)[word] + offset)


@register_jitable
def _gather(api: Any, group: Any, rows: int, columns: int, table: Any) -> None:
    """Fill the table with handles. A parameter without a gradient is alone in its column."""
    params, state, keys = group
    answer = zeroed_stack(8)
    for column in range(columns):
        table[PARAM, column] = _call(api, _Api.LIST_ITEM, (params, column))
        prefetch(table[PARAM, column])
    for column in range(columns):
        # A tensor hashes to its address, which saves calling Tensor.__hash__ in Python.
        param = table[PARAM, column]
        table[GRAD, column] = _call(api, _Api.HASHED_ITEM, (state, param, param))
        table[PARAM, column] = _handle(api, param)
        prefetch(table[GRAD, column])

    for column in range(columns):
        if column + _AHEAD < columns:
            _prefetch_behind(table[PARAM, column + _AHEAD], 0, _TENSOR_BYTES)
            _prefetch_behind(table[GRAD, column + _AHEAD], _DICT_KEYS_WORD, _SMALL_DICT_BYTES)
        param, own_state = table[PARAM, column], table[GRAD, column]
        table[GRAD, column] = _call(api, _Api.GRAD, (pointer_to(int64, param)[0],)) if param else 0
        for row in range(GRAD + 1, rows):
            key = _call(api, _Api.LIST_ITEM, (keys, row - GRAD - 1))
            table[row, column] = _call(api, _Api.DICT_ITEM, (own_state, key)) if own_state else 0
            prefetch(table[row, column])
        prefetch(table[GRAD, column])

    for column in range(columns):
        grad = table[GRAD, column]
        active = grad and _ask(api, _Api.DEFINED, grad, answer, int32)
        for row in range(GRAD, rows):
            if not active:
                table[row, column] = 0
            elif row > GRAD:
                table[row, column] = _handle(api, table[row, column])


@register_jitable
def _traits(api: Any, handle: int, answer: int, row: int) -> Any:
    traits = _mix(uint64(1), _ask(api, _Api.DTYPE, handle, answer, int32))
    dimensions = _ask(api, _Api.DIM, handle, answer, int64)
    if dimensions:
        for query in (_Api.SIZES, _Api.STRIDES):
            values = _ask(api, query, handle, answer, int64)
            for dimension in range(dimensions if values else 0):
                traits = _mix(traits, pointer_to(int64, values)[dimension])
    traits = _mix(traits, _call(api, _Api.IS_NEG, (handle,)) & 1)
    traits = _mix(traits, _call(api, _Api.IS_CONJ, (handle,)) & 1)
    # An allocator can hand out a smaller block at the address of one that was freed.
    traits = _mix(traits, _ask(api, _Api.STORAGE_SIZE, handle, answer, int64))
    if row == GRAD:
        # For the other rows, an unchanged address vouches for these.
        traits = _mix(traits, _ask(api, _Api.DEVICE_TYPE, handle, answer, int32))
        traits = _mix(traits, _ask(api, _Api.DEVICE_INDEX, handle, answer, int32))
    return traits


def _survey(
    api: Any, params: int, state: int, keys: int, rows: int, columns: int, out: Any
) -> None:
    """Fill `out` with the address table, followed by the fingerprint."""
    _gather(api, (params, state, keys), rows, columns, carray(out, (rows, columns)))
    answer = zeroed_stack(8)
    digest = uint64(columns)
    for row in range(rows):
        for index in range(row * columns, (row + 1) * columns):
            if index + 2 * _AHEAD < rows * columns:
                _prefetch_behind(out[index + 2 * _AHEAD], 0, _TENSOR_BYTES)
                near = out[index + _AHEAD]
                _prefetch_behind(pointer_to(int64, near)[0] if near else 0, _STORAGE_WORD, 128)
            handle, out[index] = out[index], 0
            if handle and _ask(api, _Api.LAYOUT, handle, answer, int32) == api[_Api.STRIDED.value]:
                digest = _mix(digest, _traits(api, handle, answer, row))
                out[index] = _ask(api, _Api.DATA, handle, answer, int64)
            digest = _mix(
                digest, (out[index] != 0) + 2 * (handle != 0) if row == GRAD else out[index]
            )
    out[rows * columns] = int64(digest)


@cache
def native_survey() -> Callable[[GroupTensors], tuple[AddressTable, int]] | None:
    """The survey, or None if this torch hides its symbols or lays tensors out otherwise."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, name, None) for name in _TORCH_SYMBOLS.values()]
    functions += [getattr(ctypes.pythonapi, name, None) for name in _PYTHON_SYMBOLS.values()]
    probe = torch.empty(0, device="cpu")
    seen = [*(ctypes.c_int64 * 2).from_address(id(probe) + _HANDLE_OFFSET - 8), hash(probe)]
    if None in functions or seen != [id(torch.Tensor), probe._cdata, id(probe)]:
        return None

    fields: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    fields += [id(torch.Tensor), id(torch.nn.Parameter), library.aoti_torch_layout_strided()]
    api = (ctypes.c_int64 * len(fields))(*fields)

    words = types.CPointer(int64)
    compiled = compile_callback(_survey, types.void(words, *[int64] * 5, words))
    pointer, item, number = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64
    # PYFUNCTYPE keeps the GIL, so no other thread can free a tensor meanwhile.
    prototype = ctypes.PYFUNCTYPE(None, pointer, item, item, item, number, number, pointer)
    call = prototype(compiled.address)

    def survey(group: GroupTensors) -> tuple[AddressTable, int]:
        rows, columns = 2 + len(group.keys), len(group.params)
        out = np.empty(rows * columns + 1, np.int64)
        call(api, group.params, group.state, group.keys, rows, columns, address_of(out))
        return out[:-1].reshape(rows, columns), out.item(-1)

    return survey
