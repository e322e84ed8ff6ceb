"""An explicit SIMD value for Numba, with loads that widen and stores that round.

Numba has no 16-bit floats, and whether its auto-vectoriser fires depends on alias checks and
cost models. An update rule written on `Lanes` is vector code on every CPU: LLVM only has to
split the lanes over the registers that the CPU has.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from hwoptim.cpu.memory import emit_prefetch

# 32 lanes of float64 overflow AVX2's registers, which costs 8% on a Zen 3.
WIDTHS = {"float32": 32, "float64": 16}
WIDTH = WIDTHS["float32"]
_CACHE_LINE = 64

# Hardware prefetchers stop at page boundaries and lose track behind a long divide. On a Zen 3,
# 384 bytes ahead gains about 8% in every precision, and 2048 loses as much in fp32 and fp64.
_PREFETCH_AHEAD = 384

# bfloat16 with the even elements in the lower lanes and the odd ones in the upper lanes, which
# needs no shuffle. Lane order must agree between streams, so all of them use it or none does.
_BFLOAT16_PAIRS = "bfloat16-pairs"

_STORED_AS = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    _BFLOAT16_PAIRS: ir.IntType(16),
}
_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_WORDS = ir.VectorType(_INT32, WIDTH)
_SHORTS = ir.VectorType(ir.IntType(16), WIDTH)
_PAIRS = ir.VectorType(_INT32, WIDTH // 2)


class Lanes(types.Type):
    """A vector of float32 or float64."""

    def __init__(self, precision: str) -> None:
        self.element = getattr(types, precision)
        self.width = WIDTHS[precision]
        self.vector = self.stored_as(precision)
        super().__init__(name=f"Lanes({precision})")

    def stored_as(self, storage: str) -> ir.VectorType:
        return ir.VectorType(_STORED_AS[storage], self.width)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


def storage_formats(dtypes: Sequence[str]) -> list[str]:
    """What to pass to `load` and `store` for streams that one rule combines."""
    if set(dtypes) == {"bfloat16"}:
        return [_BFLOAT16_PAIRS] * len(dtypes)
    return list(dtypes)


def _all(vector: ir.VectorType, value: int) -> ir.Constant:
    return vector([value] * vector.count)


def _pick(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, order: Iterable[int]) -> ir.Value:
    lanes = list(order)
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))


def _pointer(
    builder: ir.IRBuilder, address: ir.Value, index: ir.Value, vector: ir.VectorType
) -> ir.Value:
    first = builder.gep(builder.inttoptr(address, vector.element.as_pointer()), [index])
    return builder.bitcast(first, vector.as_pointer())


def _widen_pairs(builder: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    pairs = builder.bitcast(shorts, _PAIRS)
    even = builder.shl(pairs, _all(_PAIRS, 16))
    odd = builder.and_(pairs, _all(_PAIRS, 0xFFFF0000))
    return builder.bitcast(_pick(builder, even, odd, range(WIDTH)), _FLOATS)


def _round_to_pairs(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Round in 16-bit lanes. A NaN made from bfloat16 inputs has no low bits to carry from."""
    words = builder.bitcast(value, _WORDS)
    even = _pick(builder, words, words, range(WIDTH // 2))
    odd = _pick(builder, words, words, range(WIDTH // 2, WIDTH))

    def interleave(low: ir.Value, high: ir.Value) -> ir.Value:
        alternating = (lane + WIDTH * (lane % 2) for lane in range(WIDTH))
        halves = builder.bitcast(low, _SHORTS), builder.bitcast(high, _SHORTS)
        return _pick(builder, *halves, alternating)

    kept = interleave(builder.lshr(even, _all(_PAIRS, 16)), odd)
    dropped = interleave(even, builder.shl(odd, _all(_PAIRS, 16)))
    tie_broken = builder.or_(dropped, builder.and_(kept, _all(_SHORTS, 1)))
    round_up = builder.icmp_unsigned(">", tie_broken, _all(_SHORTS, 0x8000))
    return builder.add(kept, builder.zext(round_up, _SHORTS))


def _round_to_bfloat16(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    words, shorts = (ir.VectorType(ir.IntType(size), value.type.count) for size in (32, 16))
    bits = builder.bitcast(value, words)
    is_odd = builder.and_(builder.lshr(bits, _all(words, 16)), _all(words, 1))
    nearest_even = builder.add(builder.add(bits, _all(words, 0x7FFF)), is_odd)
    # The carry would turn a NaN with a full payload into a zero.
    kept = builder.select(builder.fcmp_unordered("uno", value, value), bits, nearest_even)
    return builder.trunc(builder.lshr(kept, _all(words, 16)), shorts)


@intrinsic(prefer_literal=True)
def load(_typing: Any, address: Any, index: Any, storage: Any, precision: Any) -> Any:
    """Read lanes of `precision`, starting at element `index`."""
    stored, lanes = storage.literal_value, Lanes(precision.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        pointer = _pointer(builder, args[0], args[1], lanes.stored_as(stored))
        value = builder.load(pointer, align=1)
        for offset in range(0, context.get_abi_sizeof(value.type), _CACHE_LINE):
            first = builder.bitcast(pointer, cgutils.voidptr_t)
            emit_prefetch(builder, builder.gep(first, [_INT32(_PREFETCH_AHEAD + offset)]))
        if stored == _BFLOAT16_PAIRS:
            value = _widen_pairs(builder, value)
        elif stored == "bfloat16":
            words = ir.VectorType(_INT32, lanes.width)
            bits = builder.shl(builder.zext(value, words), _all(words, 16))
            value = builder.bitcast(bits, lanes.stored_as("float32"))
        return value if value.type == lanes.vector else builder.fpext(value, lanes.vector)

    return lanes(types.int64, types.int64, storage, precision), emit


@intrinsic(prefer_literal=True)
def store(_typing: Any, address: Any, index: Any, storage: Any, lanes: Any) -> Any:
    """Write lanes, rounded to nearest with ties to even."""
    stored = storage.literal_value

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
        value = args[3]
        if stored != "float64" and lanes.element == types.float64:
            value = builder.fptrunc(value, lanes.stored_as("float32"))
        if stored == _BFLOAT16_PAIRS:
            value = _round_to_pairs(builder, value)
        elif stored == "bfloat16":
            value = _round_to_bfloat16(builder, value)
        elif stored == "float16":
            value = builder.fptrunc(value, lanes.stored_as(stored))
        builder.store(value, _pointer(builder, args[0], args[1], lanes.stored_as(stored)), align=1)

    return types.void(types.int64, types.int64, storage, lanes), emit


def _lanewise(operands: tuple[Any, ...], operation: Callable[..., ir.Value]) -> Any:
    """Type and emit an operation on lanes. Scalars are rounded to the lanes' precision."""
    lanes = next(operand for operand in operands if isinstance(operand, Lanes))

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        def as_lanes(value: ir.Value, kind: Any) -> ir.Value:
            if isinstance(kind, Lanes):
                return value
            scalar = context.cast(builder, value, kind, lanes.element)
            first = builder.insert_element(lanes.vector(ir.Undefined), scalar, _INT32(0))
            return _pick(builder, first, first, [0] * lanes.width)

        return operation(builder, *map(as_lanes, args, operands))

    return lanes(*operands), emit


def _llvm_function(name: str) -> Callable[..., ir.Value]:
    def call(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        vector = values[0].type
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * len(values)),
            f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}",
        )
        return builder.call(function, values)

    return call


@intrinsic
def sqrt(_typing: Any, value: Any) -> Any:
    return _lanewise((value,), _llvm_function("sqrt"))


@intrinsic
def multiply_add(_typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, with one rounding where the CPU has FMA."""
    return _lanewise((left, right, addend), _llvm_function("fmuladd"))


@intrinsic
def maximum(_typing: Any, left: Any, right: Any) -> Any:
    """The larger value, or NaN if either is NaN, as in torch."""
    return _lanewise((left, right), _llvm_function("maximum"))


def _define_operator(python_operator: Any, instruction: Callable[..., ir.Value]) -> None:
    @intrinsic
    def apply(_typing: Any, left: Any, right: Any) -> Any:
        return _lanewise((left, right), instruction)

    @overload(python_operator)
    def _for_lanes(left, right):  # type: ignore[no-untyped-def]  # Numba compares signatures.
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
