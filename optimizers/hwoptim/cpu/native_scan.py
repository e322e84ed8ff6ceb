"""Scan tensors, on any device, by calling torch's library from compiled code.

The smallest helpers are emitters, as Numba takes 20 to 50 ms over each function that it compiles.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import int64, types
from numba.core import cgutils

from hwoptim.cpu.callbacks import compile_callback, compile_job, emitter, inlined, openmp_entry
from hwoptim.cpu.memory import (
    CACHE_LINE,
    Values,
    call_address,
    emit_prefetch,
    fetch_and_add,
    pointer_to,
    prefetch,
    zeroed_stack,
)
from hwoptim.kernels import GRAD, PARAM, SLOTS, GroupTensors
from hwoptim.scan import CHANGED, IDLE, OPAQUE, Reader, Scan, offset_of

# torch's functions take a handle: the address of a pointer to the tensor. A Python tensor is the
# object header, which ends with its type, and then such a pointer.
_HANDLE_OFFSET = object.__basicsize__
_TYPE_OFFSET = _HANDLE_OFFSET - 8
# torch's own tensor is at least this large.
_SMALLEST_TENSOR_SIZE = 128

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
    "IS_INFERENCE": "_ZN2at6native12is_inferenceERKNS_6TensorE",
    # This one throws, but only for an inference tensor.
    "BUMP_VERSION": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}
_ANSWER_BITS = {"DEFINED": 8, "LAYOUT": 32, "DTYPE": 32, "DEVICE_TYPE": 32, "DEVICE_INDEX": 32}
_PYTHON_SYMBOLS = {
    # As they are used here these only read, so any thread may call them while one holds the GIL.
    "LIST_ITEM": "PyList_GetItem",
    "DICT_ITEM": "_PyDict_GetItem_KnownHash",
    "HASH": "PyObject_Hash",
    "TYPE_FLAGS": "PyType_GetFlags",
    # These are for the thread that holds it.
    "ATTRIBUTE": "PyObject_GetAttr",
    "COMPARE": "PyObject_RichCompareBool",
    "SET_LIST_ITEM": "PyList_SetItem",
    "RELEASE": "Py_DecRef",
}
_IS_A_DICT, _EQUALS, _PLACEMENTS = 1 << 29, 2, "placements"
_POSITIVE = (1 << 63) - 1
# The fields of `api`, the array that gives compiled code this process's addresses.
_CONSTANTS = "TENSOR", "PARAMETER", "STRIDED", "READ_BLOCKS", "OBJECT_SLOT", "PLACEMENTS"
# These are 0 unless the scan goes through DTensors.
_OF_DTENSORS = "DTENSOR", "SHARD_SLOT", "SPEC_SLOT"
_FIELDS = [*_TORCH_SYMBOLS, *_PYTHON_SYMBOLS, *_CONSTANTS, *_OF_DTENSORS]
# The fields of a job. From _API to _OUT they are `_scan`'s arguments.
_CURSOR, _API, _PARAMS, _STATE, _COUNTS, _KEYS, _ROWS, _COLUMNS, _OUT, _IS_LAST_TURN = range(10)
_JOB_BYTES = 8 * (_IS_LAST_TURN + 1)

# Cache misses are most of the cost. So each pass over a block of columns starts to fetch what the
# next one reads, and a block is small enough for all of that to stay at hand.
_BLOCK = 16
# A thread claims this many blocks' columns at a time.
_CLAIMED = 4 * _BLOCK
_BLOCK_BYTES = 8 * _BLOCK
# In bytes. These only steer prefetches: a wrong one is harmless.
_TENSOR_SIZE, _STORAGE_AT, _AUTOGRAD_AT, _VERSION_AT = 192, 16, 24, 40
_SMALL_DICT_SIZE, _DICT_KEYS_AT = 128, 32

_WORD = ir.IntType(64)
_NULL = _WORD(0)


def _emit_load(builder: IRBuilder, address: Value, offset: Value) -> Value:
    """The word at an offset from an address, or 0 if the address is."""
    pointer = builder.inttoptr(builder.add(address, offset), _WORD.as_pointer())
    nothing = cgutils.global_constant(builder, builder.module.get_unique_name("nothing"), _NULL)
    return builder.load(builder.select(cgutils.is_null(builder, address), nothing, pointer))


def _emit_field(builder: IRBuilder, api: Value, name: str) -> Value:
    return builder.load(builder.gep(api, [_WORD(_FIELDS.index(name))]))


def _emit_call(builder: IRBuilder, api: Value, name: str, arguments: Values) -> Value:
    signature = ir.FunctionType(_WORD, [value.type for value in arguments]).as_pointer()
    return builder.call(builder.inttoptr(_emit_field(builder, api, name), signature), arguments)


_load = emitter(int64)(_emit_load)
_field = emitter(int64)(_emit_field)
_call = emitter(int64)(_emit_call)


@emitter(int64)
def _ask(builder: IRBuilder, api: Value, query: str, handle: Value) -> Value:
    """Call one of the C interface's getters."""
    answer = cgutils.alloca_once_value(builder, _NULL)
    _emit_call(builder, api, query, [handle, answer])
    # A load that is wider than the store before it would wait for that to reach the cache.
    kind = ir.IntType(_ANSWER_BITS.get(query, 64))
    return builder.zext(builder.load(builder.bitcast(answer, kind.as_pointer())), _WORD)


@emitter(int64)
def _mix(builder: IRBuilder, digest: Value, values: Values) -> Value:
    for value in values:
        product = builder.mul(builder.xor(digest, value), _WORD(0x9E3779B97F4A7C15))
        product = builder.add(product, _WORD(1))
        digest = builder.xor(product, builder.lshr(product, _WORD(32)))
    return digest


@emitter(int64)
def _handle(builder: IRBuilder, api: Value, item: Value) -> Value:
    """An ordinary tensor's handle, and 0 for a missing object, a subclass or anything else.

    In a scan through DTensors, one of those stands for its shard.
    """

    def is_a(name: str) -> Value:
        kind = _emit_load(builder, item, _WORD(_TYPE_OFFSET))
        return builder.icmp_signed("==", kind, _emit_field(builder, api, name))

    whole = builder.select(is_a("DTENSOR"), item, _NULL)
    shard = _emit_load(builder, whole, _emit_field(builder, api, "SHARD_SLOT"))
    item = builder.select(cgutils.is_null(builder, whole), item, shard)
    is_ordinary = builder.or_(is_a("TENSOR"), is_a("PARAMETER"))
    return builder.select(is_ordinary, builder.add(item, _WORD(_HANDLE_OFFSET)), _NULL)


@emitter()
def _prefetch_behind(builder: IRBuilder, holder: Value, offset: Value, size: int) -> None:
    """Start to fetch what a pointer in `holder` leads to, unless `holder` is 0."""
    with builder.if_then(cgutils.is_not_null(builder, holder)):
        start = builder.inttoptr(_emit_load(builder, holder, offset), cgutils.voidptr_t)
        for line in range(0, size, CACHE_LINE):
            emit_prefetch(builder, builder.gep(start, [_WORD(line)]))


@emitter(types.CPointer(int64))
def _cells(builder: IRBuilder, job: Value, row: Value, first: Value) -> Value:
    """Point to a row of the scan's buffer, from a column on."""
    columns, out = (builder.load(builder.gep(job, [_WORD(field)])) for field in (_COLUMNS, _OUT))
    start = builder.inttoptr(out, _WORD.as_pointer())
    return builder.gep(start, [builder.add(builder.mul(row, columns), first)])


@inlined
def _find_gradients(api: Any, job: Any, first: int, count: int) -> None:
    """Leave the objects of the parameters that have a gradient, and those gradients' handles."""
    params, grads = _cells(job, PARAM, first), _cells(job, GRAD, first)
    prints = _cells(job, job[_ROWS], first)
    for i in range(count):
        params[i] = _call(api, "LIST_ITEM", (job[_PARAMS], first + i))
        prefetch(params[i])
    for i in range(count):
        grads[i] = _handle(api, params[i])
        prints[i] = IDLE if grads[i] else OPAQUE
        _prefetch_behind(grads[i], 0, _TENSOR_SIZE)
    for i in range(count):
        _prefetch_behind(_load(grads[i], 0), _AUTOGRAD_AT, CACHE_LINE)
    for i in range(count):
        if grads[i]:
            grads[i] = _call(api, "GRAD", (_load(grads[i], 0),))
            _prefetch_behind(grads[i], 0, CACHE_LINE)
    for i in range(count):
        if not (grads[i] and _ask(api, "DEFINED", grads[i])):
            params[i] = grads[i] = 0


@inlined
def _find_state(api: Any, job: Any, first: int, count: int) -> None:
    """Fill the rows after the gradients' with each parameter's objects."""
    params, kept = _cells(job, PARAM, first), pointer_to(int64, zeroed_stack(_BLOCK_BYTES))
    searched = 0
    for row in range(SLOTS, job[_ROWS]):
        holder = job[_COUNTS] if row == job[_ROWS] - 1 else job[_STATE]
        if holder != searched:
            searched = holder
            for i in range(count):
                # A tensor hashes to its address, which saves calling Tensor.__hash__ in Python.
                param = params[i]
                kept[i] = _call(api, "DICT_ITEM", (holder, param, param)) if param else 0
                prefetch(kept[i])
            for i in range(count):
                kind = _load(kept[i], _TYPE_OFFSET)
                if not (kind and _call(api, "TYPE_FLAGS", (kind,)) & _IS_A_DICT):
                    kept[i] = 0
                _prefetch_behind(kept[i], _DICT_KEYS_AT, _SMALL_DICT_SIZE)
        key, found = _call(api, "LIST_ITEM", (job[_KEYS], row - SLOTS)), _cells(job, row, first)
        hashed = _call(api, "HASH", (key,))
        for i in range(count):
            found[i] = _call(api, "DICT_ITEM", (kept[i], key, hashed)) if kept[i] else 0
            prefetch(found[i])


@inlined
def _read_row(api: Any, job: Any, row: int, first: int, count: int) -> None:
    """Turn objects into addresses, and mix each tensor's traits into its column's fingerprint."""
    cells, prints = _cells(job, row, first), _cells(job, job[_ROWS], first)
    for i in range(count):
        if row != GRAD:
            cells[i] = _handle(api, cells[i])
        _prefetch_behind(cells[i], 0, _TENSOR_SIZE)
    for i in range(count):
        _prefetch_behind(_load(cells[i], 0), _STORAGE_AT, CACHE_LINE)
        if row == PARAM:
            _prefetch_behind(_load(cells[i], 0), _VERSION_AT, CACHE_LINE)
    for i in range(count):
        handle = cells[i]
        if not handle:
            continue
        digest, address = _mix(prints[i], (row,)), 0
        if _ask(api, "LAYOUT", handle) == _field(api, "STRIDED"):
            is_neg, is_conj = _call(api, "IS_NEG", (handle,)), _call(api, "IS_CONJ", (handle,))
            # An allocator can hand out a smaller block at the address of one that was freed.
            held = _ask(api, "STORAGE_SIZE", handle)
            digest = _mix(digest, (_ask(api, "DTYPE", handle), is_neg & 1, is_conj & 1, held))
            dimensions = _ask(api, "DIM", handle)
            if dimensions:
                sizes, strides = _ask(api, "SIZES", handle), _ask(api, "STRIDES", handle)
                for at in range(dimensions):
                    digest = _mix(digest, (_load(sizes, 8 * at), _load(strides, 8 * at)))
            if row == GRAD:
                # For the other rows, an unchanged address vouches for these.
                device = _ask(api, "DEVICE_TYPE", handle), _ask(api, "DEVICE_INDEX", handle)
                digest = _mix(digest, device)
            address = _ask(api, "DATA", handle)
        digest = _mix(digest, (int64(address != 0) if row == GRAD else address,))
        cells[i], prints[i] = address, digest & _POSITIVE | 2
        if row == PARAM and not _call(api, "IS_INFERENCE", (handle,)) & 1:
            _call(api, "BUMP_VERSION", (handle,))


def _read_blocks(job: Any) -> None:
    """Read all but the gradients' row, or at the last turn only that."""
    api, columns, is_last_turn = pointer_to(int64, job[_API]), job[_COLUMNS], job[_IS_LAST_TURN]
    first = stop = 0
    while True:
        if first == stop:
            first = fetch_and_add(job, _CLAIMED)
            stop = first + _CLAIMED
        if first >= columns:
            return
        count = _BLOCK if first + _BLOCK < columns else columns - first
        if not is_last_turn:
            if not _field(api, "DTENSOR"):
                _find_gradients(api, job, first, count)
            _find_state(api, job, first, count)
        for row in range(job[_ROWS]):
            if (row == GRAD) == is_last_turn:
                _read_row(api, job, row, first, count)
        first += _BLOCK


def _scan(
    api_at: int,
    params: int,
    state: int,
    counts: int,
    keys: int,
    rows: int,
    columns: int,
    out: int,
    openmp: int,
    threads: int,
) -> int:
    """Do a `Scan`'s `read`, into its buffer `out`."""
    api, job = pointer_to(int64, api_at), pointer_to(int64, zeroed_stack(_JOB_BYTES))
    job[_API], job[_PARAMS], job[_STATE], job[_COUNTS] = api_at, params, state, counts
    job[_KEYS], job[_ROWS], job[_COLUMNS], job[_OUT] = keys, rows, columns, out
    if openmp:
        call_address(openmp, (_field(api, "READ_BLOCKS"), job, threads, 0))
    else:
        _call(api, "READ_BLOCKS", (job,))
    # A gradient may be of a subclass that answers in Python, which only this thread can run.
    job[_CURSOR], job[_IS_LAST_TURN] = 0, 1
    _call(api, "READ_BLOCKS", (job,))

    prints, planned, active = _cells(job, rows, 0), _cells(job, rows + 1, 0), 0
    for column in range(columns):
        if prints[column] != IDLE and prints[column] != planned[column]:
            return CHANGED
        active += prints[column] > OPAQUE
    return active


def _find_sharded_gradients(
    api_at: int, wholes: int, specs: int, placements: int, rows: int, columns: int, out: int
) -> int:
    """`_find_gradients`, for DTensors. Returns 0 if one is not cut as `DTensors` says."""
    api, job = pointer_to(int64, api_at), pointer_to(int64, zeroed_stack(_JOB_BYTES))
    job[_COLUMNS], job[_OUT] = columns, out
    kind, spec_at = _field(api, "DTENSOR"), _field(api, "SPEC_SLOT")
    params, grads, prints = _cells(job, PARAM, 0), _cells(job, GRAD, 0), _cells(job, rows, 0)
    for first in range(0, columns, _BLOCK):
        stop = first + _BLOCK if first + _BLOCK < columns else columns
        for i in range(first, stop):
            params[i] = _call(api, "LIST_ITEM", (wholes, i))
            prefetch(params[i])
            prefetch(params[i] + spec_at)
        for i in range(first, stop):
            spec = _call(api, "LIST_ITEM", (specs, i))
            if _load(params[i], _TYPE_OFFSET) != kind or _load(params[i], spec_at) != spec:
                return 0
            prints[i] = IDLE if _handle(api, params[i]) else OPAQUE
            _prefetch_behind(params[i], _HANDLE_OFFSET, _TENSOR_SIZE)
        for i in range(first, stop):
            _prefetch_behind(_load(params[i], _HANDLE_OFFSET), _AUTOGRAD_AT, CACHE_LINE)
            _prefetch_behind(_load(params[i], _HANDLE_OFFSET), _VERSION_AT, CACHE_LINE)
        for i in range(first, stop):
            grads[i] = _call(api, "GRAD", (_load(params[i], _HANDLE_OFFSET),))
            _prefetch_behind(grads[i], 0, _TENSOR_SIZE)
        for i in range(first, stop):
            if not _ask(api, "DEFINED", grads[i]):
                params[i] = grads[i] = 0
            grads[i] = _load(_load(grads[i], 0), _field(api, "OBJECT_SLOT"))
            prefetch(grads[i])
            prefetch(grads[i] + spec_at)
        for i in range(first, stop):
            is_sharded = _load(grads[i], _TYPE_OFFSET) == kind and _load(grads[i], spec_at) != 0
            if params[i] and not is_sharded:
                return 0
            _prefetch_behind(grads[i], spec_at, CACHE_LINE)
            prefetch(_call(api, "LIST_ITEM", (placements, i)))
        for i in range(first, stop):
            if not params[i]:
                continue
            found = _call(api, "ATTRIBUTE", (_load(grads[i], spec_at), _field(api, "PLACEMENTS")))
            wanted = _call(api, "LIST_ITEM", (placements, i))
            if not found or _call(api, "COMPARE", (found, wanted, _EQUALS)) & 3 != 1:
                _call(api, "RELEASE", (found,))
                return 0
            # Comparing takes a microsecond, unless the two are one object, as they next may be.
            _call(api, "SET_LIST_ITEM", (placements, i, found))
            grads[i] = _handle(api, grads[i])
            if not grads[i]:
                return 0
            # A DTensor has a version of its own, and is what autograd saves.
            whole = params[i] + _HANDLE_OFFSET
            if not _call(api, "IS_INFERENCE", (whole,)) & 1:
                _call(api, "BUMP_VERSION", (whole,))
    return 1


def _with_the_gil(function: Any, objects: int, words: int) -> Any:
    """Compile a function of `api`, objects and words. No other thread can free a tensor in it."""
    compiled = compile_callback(function, int64(*[int64] * (1 + objects + words)))
    word, item = ctypes.c_void_p, ctypes.py_object
    call: Any = ctypes.PYFUNCTYPE(ctypes.c_int64, word, *[item] * objects, *[word] * words)
    call = call(compiled.address)
    call.keeps_the_code = compiled
    return call


def native_reader() -> Reader | None:
    """Compile the reader. None if this torch hides its symbols or lays tensors out otherwise."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, name, None) for name in _TORCH_SYMBOLS.values()]
    functions += [getattr(ctypes.pythonapi, name, None) for name in _PYTHON_SYMBOLS.values()]
    sample = torch.empty(0, device="cpu")
    seen = [*(ctypes.c_int64 * 2).from_address(id(sample) + _TYPE_OFFSET), hash(sample)]
    if None in functions or seen != [id(torch.Tensor), sample._cdata, id(sample)]:
        return None

    fields: list[Any] = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    fields += [id(torch.Tensor), id(torch.nn.Parameter), library.aoti_torch_layout_strided()]
    # Where torch's tensor points back to its Python object.
    object_slot = offset_of(sample, sample._cdata, _SMALLEST_TENSOR_SIZE)
    fields += [compile_job(_read_blocks).address, object_slot or 0, id(_PLACEMENTS)]
    Api = ctypes.c_int64 * len(_FIELDS)
    ordinary, call = Api(*fields), _with_the_gil(_scan, 4, 5)

    @cache
    def for_dtensors(kind: type, *slots: int) -> tuple[Any, Any]:
        return Api(*fields, id(kind), *slots), _with_the_gil(_find_sharded_gradients, 3, 3)

    def read(scan: Scan, group: GroupTensors) -> int:
        openmp, threads = (openmp_entry(), torch.get_num_threads()) if scan.on_threads else (0, 1)
        api = ordinary
        if cut := scan.through:
            api, find = for_dtensors(cut.kind, cut.shard_slot, cut.spec_slot)
            buffer = scan.rows, scan.columns, scan.address
            if not (object_slot and find(api, group.params, cut.specs, cut.placements, *buffer)):
                return CHANGED
        active: int = call(api, *group[:4], scan.rows, scan.columns, scan.address, openmp, threads)
        return active

    return read
