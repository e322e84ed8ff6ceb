"""Raw addresses, and the Numba intrinsics that work with them."""

import ctypes
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hwoptim.cpu.callbacks import emitter

Values = list[Value]

CACHE_LINE = 64
_INT64 = ir.IntType(64)


def address_of(array: Any) -> int:
    """The address of a contiguous, writable array, far cheaper than `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


@intrinsic
def pointer_to(_typing: Any, element: Any, address: Any) -> Any:
    pointer = types.CPointer(element.instance_type)

    def emit(context: Any, builder: IRBuilder, _signature: Any, args: Any) -> Value:
        return builder.inttoptr(args[1], context.get_value_type(pointer))

    return pointer(element, types.int64), emit


@emitter(lambda pointer, positions: types.Tuple([pointer.dtype] * len(positions)))
def gather(builder: IRBuilder, pointer: Value, positions: Values) -> Values:
    """A tuple of the values at a tuple of positions."""
    return [builder.load(builder.gep(pointer, [index])) for index in positions]


@emitter(lambda count, **_: types.UniTuple(types.int64, count))
def fields_of(builder: IRBuilder, job: Value, first: int, count: int) -> Values:
    """Some consecutive fields of a job, whose field 0 is its cursor."""
    return [builder.load(builder.gep(job, [_INT64(first + index)])) for index in range(count)]


def _emit_stack(builder: IRBuilder, size: int) -> Value:
    """The address of `size` bytes on this thread's stack, at the start of a cache line."""
    block = cgutils.alloca_once(builder, _INT64, size=size // 8)
    block.align = CACHE_LINE
    return builder.ptrtoint(block, _INT64)


stack = emitter(types.int64)(_emit_stack)


@emitter(types.int64)
def zeroed_stack(builder: IRBuilder, size: int) -> Value:
    address = _emit_stack(builder, size)
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), _INT64(size), 0)
    return address


@emitter()
def copy_bytes(builder: IRBuilder, target: Value, source: Value, size: Value) -> None:
    pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, *pointers, size, 1)


@emitter()
def clear_bytes(builder: IRBuilder, target: Value, size: Value) -> None:
    cgutils.memset(builder, builder.inttoptr(target, cgutils.voidptr_t), size, 0)


@emitter(types.int64)
def fetch_and_add(builder: IRBuilder, pointer: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", pointer, amount, "monotonic")


@emitter(types.int64)
def call_address(builder: IRBuilder, function: Value, arguments: Values) -> Value:
    """Call a C function with a tuple of arguments. The result means something if it is a word."""
    signature = ir.FunctionType(_INT64, [value.type for value in arguments])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


def emit_prefetch(builder: IRBuilder, pointer: Value) -> None:
    flag = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, into_l1, as_data = flag(0), flag(3), flag(1)
    builder.call(function, [pointer, for_reading, into_l1, as_data])


@emitter()
def prefetch(builder: IRBuilder, address: Value) -> None:
    """Start to fetch a cache line. Any address is safe."""
    emit_prefetch(builder, builder.inttoptr(address, cgutils.voidptr_t))
