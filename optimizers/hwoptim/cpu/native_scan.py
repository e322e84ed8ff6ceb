"""Scan tensors, on any device, by calling torch's library from compiled code."""

import ctypes
from enum import IntEnum
from typing import Any, cast

import torch
from numba import carray, int32, int64, types, uint64
from numba.extending import register_jitable

from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.memory import call_address, pointer_to, prefetch, zeroed_stack
from hwoptim.kernels import GRAD, PARAM, GroupTensors
from hwoptim.scan import CHANGED, IDLE, OPAQUE, Reader, Scan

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
def _find_gradients(api: Any, params: int, table: Any, prints: Any, answer: int) -> None:
    """Leave the objects of the parameters that have a gradient, and those gradients' handles."""
    columns = len(prints)
    for column in range(columns):
        table[PARAM, column] = _call(api, _Api.LIST_ITEM, (params, column))
        prefetch(table[PARAM, column])
    for column in range(columns):
        _prefetch_behind(_handle(api, table[PARAM, column]), 0, _TENSOR_BYTES)
    for column in range(columns):
        param = _handle(api, table[PARAM, column])
        table[GRAD, column] = _call(api, _Api.GRAD, (pointer_to(int64, param)[0],)) if param else 0
        prints[column] = IDLE if param else OPAQUE
        prefetch(table[GRAD, column])
    for column in range(columns):
        grad = table[GRAD, column]
        if not (grad and _ask(api, _Api.DEFINED, grad, answer, int32)):
            table[PARAM, column] = table[GRAD, column] = 0


@register_jitable
def _find_state(api: Any, holder: int, keys: int, first: int, stop: int, table: Any) -> None:
    """Fill these rows with the objects that `holder` has for each parameter."""
    columns = table.shape[1]
    for column in range(columns):
        # A tensor hashes to its address, which saves calling Tensor.__hash__ in Python.
        param = table[PARAM, column]
        table[first, column] = _call(api, _Api.HASHED_ITEM, (holder, param, param)) if param else 0
        prefetch(table[first, column])
    for column in range(columns):
        if column + _AHEAD < columns:
            _prefetch_behind(table[first, column + _AHEAD], _DICT_KEYS_WORD, _SMALL_DICT_BYTES)
        own = table[first, column]
        for row in range(first, stop):
            key = _call(api, _Api.LIST_ITEM, (keys, row - GRAD - 1))
            table[row, column] = _call(api, _Api.DICT_ITEM, (own, key)) if own else 0
            prefetch(table[row, column])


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


@register_jitable
def _read_row(api: Any, row: int, handles: Any, prints: Any, answer: int) -> None:
    """Turn handles into addresses, and mix each tensor's traits into its column's fingerprint."""
    columns = len(handles)
    for column in range(columns):
        if column + 2 * _AHEAD < columns:
            _prefetch_behind(handles[column + 2 * _AHEAD], 0, _TENSOR_BYTES)
            near = handles[column + _AHEAD]
            _prefetch_behind(pointer_to(int64, near)[0] if near else 0, _STORAGE_WORD, 128)
        handle = handles[column]
        if handle:
            digest, address = _mix(uint64(prints[column]), row), 0
            if _ask(api, _Api.LAYOUT, handle, answer, int32) == api[_Api.STRIDED.value]:
                digest = _mix(digest, _traits(api, handle, answer, row))
                address = _ask(api, _Api.DATA, handle, answer, int64)
            digest = _mix(digest, int64(address != 0) if row == GRAD else address)
            handles[column], prints[column] = address, int64(digest >> uint64(1)) | 2


def _scan(
    api: Any, params: int, state: int, counts: int, keys: int, rows: int, columns: int, out: Any
) -> int:
    """`out` is the buffer of a `Scan`, and the result is that of its `read`."""
    table, answer = carray(out, (rows + 2, columns)), zeroed_stack(8)
    prints, planned = table[rows], table[rows + 1]
    _find_gradients(api, params, table, prints, answer)
    if state == counts:
        _find_state(api, state, keys, GRAD + 1, rows, table)
    else:
        _find_state(api, state, keys, GRAD + 1, rows - 1, table)
        _find_state(api, counts, keys, rows - 1, rows, table)
    for row in range(rows):
        if row != GRAD:
            for column in range(columns):
                table[row, column] = _handle(api, table[row, column])
        _read_row(api, row, table[row], prints, answer)

    active = 0
    for column in range(columns):
        if prints[column] != IDLE and prints[column] != planned[column]:
            return CHANGED
        active += prints[column] > OPAQUE
    return active


def native_reader() -> Reader | None:
    """None if this torch hides its symbols or lays tensors out otherwise."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, name, None) for name in _TORCH_SYMBOLS.values()]
    functions += [getattr(ctypes.pythonapi, name, None) for name in _PYTHON_SYMBOLS.values()]
    sample = torch.empty(0, device="cpu")
    seen = [*(ctypes.c_int64 * 2).from_address(id(sample) + _HANDLE_OFFSET - 8), hash(sample)]
    if None in functions or seen != [id(torch.Tensor), sample._cdata, id(sample)]:
        return None

    fields: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    fields += [id(torch.Tensor), id(torch.nn.Parameter), library.aoti_torch_layout_strided()]
    api = (ctypes.c_int64 * len(fields))(*fields)

    words = types.CPointer(int64)
    compiled = compile_callback(_scan, int64(words, *[int64] * 6, words))
    pointer, item, number = ctypes.c_void_p, ctypes.py_object, ctypes.c_int64
    # PYFUNCTYPE keeps the GIL, so no other thread can free a tensor meanwhile.
    call = ctypes.PYFUNCTYPE(number, pointer, *[item] * 4, number, number, pointer)(
        compiled.address
    )

    def read(scan: Scan, group: GroupTensors, _keep_the_code: Any = compiled) -> int:
        active: int = call(api, *group, scan.rows, scan.columns, scan.address)
        return active

    return read
