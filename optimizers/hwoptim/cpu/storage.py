"""Loads that widen, and stores that round: to nearest even, or by `noise` if there is some."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import register_model

from hwoptim.cpu.callbacks import emitter, target_has
from hwoptim.cpu.lanes import (
    INT32,
    WIDTH,
    WIDTHS,
    Lanes,
    VectorModel,
    broadcast,
    llvm_function,
    pick,
)
from hwoptim.cpu.memory import CACHE_LINE, Values, emit_prefetch
from hwoptim.kernels import MULTIPLIERS, SHIFTS

_INT16 = ir.IntType(16)
_SIGN, _EXPONENT, _SMALLEST_FP16_EXPONENT = 1 << 31, 0xFF << 23, (127 - 14) << 23
_TOWARDS_ZERO = 3

# Hardware prefetchers stop at page boundaries and lose track behind a long divide. On a Zen 3,
# these distances in bytes gain about 8%, and 2048 loses as much in fp32 and fp64.
WIDE_AHEAD, _NARROW_AHEAD = 384, 1024
# For the two wide streams of a rule that has no slots, this one gains a tenth more.
SLOTLESS_AHEAD = 128

# bfloat16 with the even elements in the lower lanes and the odd ones in the upper lanes, which
# needs no shuffle. Lane order must agree between streams, so all of them use it or none does. A NaN
# that is made from such streams has no low bits, so rounding cannot carry it over into a zero.
BFLOAT16_PAIRS = "bfloat16-pairs"

STORED_AS = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    BFLOAT16_PAIRS: ir.IntType(16),
}
_SHORTS, _PAIRS = ir.VectorType(_INT16, WIDTH), ir.VectorType(INT32, WIDTH // 2)


def every(vector: ir.VectorType, value: float) -> ir.Constant:
    return vector([value] * vector.count)


def vectors_of(width: int) -> tuple[ir.VectorType, ...]:
    """Of bytes, of 32-bit words and of floats."""
    return tuple(ir.VectorType(kind, width) for kind in (ir.IntType(8), INT32, ir.FloatType()))


def to_precision(builder: IRBuilder, value: Value, vector: ir.VectorType) -> Value:
    return (builder.fptrunc if vector.element == ir.FloatType() else builder.fpext)(value, vector)


def hash_elements(builder: IRBuilder, key: Value, first: Value, width: int) -> Value:
    """`hwoptim.kernels.mix` in 32-bit lanes, each of which serves two elements."""
    words = ir.VectorType(INT32, width // 2)
    start = builder.trunc(builder.add(key, builder.lshr(first, first.type(1))), INT32)
    value = builder.add(broadcast(builder, start, words.count), words(list(range(words.count))))
    for shift, multiplier in zip(SHIFTS, (*MULTIPLIERS, 1), strict=True):
        value = builder.xor(value, builder.lshr(value, every(words, shift)))
        value = builder.mul(value, every(words, multiplier))
    return builder.bitcast(value, ir.VectorType(_INT16, width))


def spread(builder: IRBuilder, ints: Value, *, paired: bool, signed: bool = False) -> Value:
    """Whole numbers in the order of memory, as 32-bit lanes."""
    extend, words = builder.sext if signed else builder.zext, ir.VectorType(INT32, ints.type.count)
    if not paired:
        return extend(ints, words)
    pairs, sixteen = builder.bitcast(extend(ints, _SHORTS), _PAIRS), every(_PAIRS, 16)
    lower = builder.ashr if signed else builder.lshr
    even, odd = lower(builder.shl(pairs, sixteen), sixteen), lower(pairs, sixteen)
    return pick(builder, even, odd, range(WIDTH))


def half_of(builder: IRBuilder, value: Value, *, paired: bool, high: bool = True) -> Value:
    """The high or the low 16 bits of 32-bit lanes, in the order of memory."""
    words, shorts = (ir.VectorType(kind, value.type.count) for kind in (INT32, _INT16))
    bits = builder.bitcast(value, words)
    if not paired:
        return builder.trunc(builder.lshr(bits, every(words, 16 * high)), shorts)
    even, odd = (pick(builder, bits, bits, range(at, at + WIDTH // 2)) for at in (0, WIDTH // 2))
    even = builder.lshr(even, every(_PAIRS, 16 * high))
    odd = builder.shl(odd, every(_PAIRS, 0 if high else 16))
    alternating = (lane + WIDTH * (lane % 2) for lane in range(WIDTH))
    return pick(builder, builder.bitcast(even, shorts), builder.bitcast(odd, shorts), alternating)


def _raised(builder: IRBuilder, value: Value, lift: Value | None, *, any_nan: bool) -> Value:
    """The bits whose high half is the bfloat16: after `lift`, or else nearest with ties to even."""
    words = ir.VectorType(INT32, value.type.count)
    bits = builder.bitcast(value, words)
    if lift is None:
        is_odd = builder.and_(builder.lshr(bits, every(words, 16)), every(words, 1))
        lift = builder.add(is_odd, every(words, 0x7FFF))
    if any_nan:
        # The carry would turn a NaN with a full payload into a zero.
        lift = builder.select(builder.fcmp_ordered("ord", value, value), lift, words(None))
    return builder.add(bits, lift)


def to_bfloat16(
    builder: IRBuilder,
    value: Value,
    noise: Value | None,
    *,
    paired: bool = False,
    any_nan: bool = True,
) -> Value:
    if paired and noise is None:
        # In 16-bit lanes this takes fewer instructions.
        kept, dropped = (half_of(builder, value, paired=True, high=high) for high in (True, False))
        tie_broken = builder.or_(dropped, builder.and_(kept, every(_SHORTS, 1)))
        round_up = builder.icmp_unsigned(">", tie_broken, every(_SHORTS, 0x8000))
        return builder.add(kept, builder.zext(round_up, _SHORTS))
    lift = None if noise is None else spread(builder, noise, paired=paired)
    return half_of(builder, _raised(builder, value, lift, any_nan=any_nan), paired=paired)


def from_bfloat16(builder: IRBuilder, shorts: Value, *, paired: bool = False) -> Value:
    words = spread(builder, shorts, paired=paired)
    floats = ir.VectorType(ir.FloatType(), words.type.count)
    return builder.bitcast(builder.shl(words, every(words.type, 16)), floats)


def to_float16(builder: IRBuilder, value: Value, noise: Value | None) -> Value:
    floats, words = value.type, ir.VectorType(INT32, value.type.count)
    halves = ir.VectorType(ir.HalfType(), floats.count)
    if noise is None:
        return builder.fptrunc(value, halves)

    # The signed power of two below the value, but no less than fp16's smallest normal number: a
    # unit in the last place is 2^-10 of that. One comparison lifts each sign.
    scale = builder.and_(builder.bitcast(value, words), every(words, _SIGN | _EXPONENT))
    for compare, sign in ((builder.icmp_unsigned, 0), (builder.icmp_signed, _SIGN)):
        smallest = every(words, sign | _SMALLEST_FP16_EXPONENT)
        scale = builder.select(compare(">", scale, smallest), scale, smallest)
    multiply_add = llvm_function("fmuladd")
    steps = builder.sitofp(builder.zext(builder.lshr(noise, every(noise.type, 3)), words), floats)
    # Never quite 0, which would turn an infinity into a NaN.
    share = multiply_add(builder, steps, every(floats, 2.0**-23), every(floats, 2.0**-100))
    raised = multiply_add(builder, builder.bitcast(scale, floats), share, value)
    if target_has("f16c"):
        # Truncating never overflows, so fp32's own limit is brought down to fp16's and back.
        stretched = builder.fmul(raised, every(floats, 2.0**112))
        return _truncate_with_f16c(builder, builder.fmul(stretched, every(floats, 2.0**-112)))
    ulp = builder.bitcast(builder.sub(scale, every(words, 10 << 23)), floats)
    units = llvm_function("floor")(builder, builder.fdiv(raised, ulp))
    return builder.fptrunc(builder.fmul(units, ulp), halves)


def _truncate_with_f16c(builder: IRBuilder, value: Value) -> Value:
    """LLVM has no portable conversion towards zero, and doing without costs 15% on a Zen 3."""
    width, name = (
        (16, "avx512.mask.vcvtps2ph.512") if target_has("avx512f") else (8, "vcvtps2ph.256")
    )
    floats, shorts = (ir.VectorType(kind, width) for kind in (ir.FloatType(), _INT16))
    every_lane = [shorts(None), _INT16(-1)] if width == 16 else []
    options = [INT32(_TOWARDS_ZERO), *every_lane]
    signature = ir.FunctionType(shorts, [floats, *(option.type for option in options)])
    convert = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    parts = [
        builder.call(convert, [pick(builder, value, value, range(start, start + width)), *options])
        for start in range(0, value.type.count, width)
    ]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [pick(builder, low, high, range(2 * low.type.count)) for low, high in pairs]
    return parts[0]


def storage_formats(dtypes: Sequence[str]) -> list[str]:
    """What to pass to `load` and `store` for streams that one rule combines."""
    if set(dtypes) <= {"bfloat16", "int8", "uint8"}:
        return [BFLOAT16_PAIRS if dtype == "bfloat16" else dtype for dtype in dtypes]
    return list(dtypes)


def vector_at(builder: IRBuilder, address: Value, index: Value, vector: ir.VectorType) -> Value:
    first = builder.gep(builder.inttoptr(address, vector.element.as_pointer()), [index])
    return builder.bitcast(first, vector.as_pointer())


def widen(builder: IRBuilder, value: Value, stored: str, vector: ir.VectorType) -> Value:
    if STORED_AS[stored] == _INT16:
        value = from_bfloat16(builder, value, paired=stored == BFLOAT16_PAIRS)
    return value if value.type == vector else builder.fpext(value, vector)


def emit_read(
    builder: IRBuilder,
    address: Value,
    index: Value,
    vector: ir.VectorType,
    wide_ahead: int = WIDE_AHEAD,
) -> Value:
    """Read a vector as it is stored, and start to fetch those ahead of it."""
    pointer = vector_at(builder, address, index, vector)
    value = builder.load(pointer, align=1)
    size = cpu_target.target_context.get_abi_sizeof(vector)
    ahead = _NARROW_AHEAD if size < 4 * vector.count else wide_ahead
    for offset in range(ahead, ahead + size, CACHE_LINE):
        first = builder.bitcast(pointer, cgutils.voidptr_t)
        emit_prefetch(builder, builder.gep(first, [INT32(offset)]))
    return value


def _emit_load(
    builder: IRBuilder, address: Value, index: Value, stored: str, precision: str, ahead: int
) -> Value:
    """Read lanes of `precision`, starting at element `index`."""
    vector = Lanes(precision).vector
    value = emit_read(
        builder, address, index, ir.VectorType(STORED_AS[stored], vector.count), ahead
    )
    return widen(builder, value, stored, vector)


load = emitter(lambda precision, **_: Lanes(precision))(_emit_load)


def lanes_for_each(formats: str, precision: str, **_: Any) -> Any:
    return types.Tuple([Lanes(precision)] * len(formats.split()))


@emitter(lanes_for_each)
def load_each(
    builder: IRBuilder, addresses: Values, index: Value, formats: str, precision: str
) -> Values:
    """`load` for a tuple of addresses, whose `formats` are listed with spaces between."""
    streams = zip(addresses, formats.split(), strict=True)
    return [_emit_load(builder, at, index, stored, precision, WIDE_AHEAD) for at, stored in streams]


class _Noise(types.Type):
    """16 random bits for each element, in the order of the elements in memory."""

    def __init__(self, width: int) -> None:
        self.vector = ir.VectorType(_INT16, width)
        super().__init__(name=f"Noise({width})")


register_model(_Noise)(VectorModel)


@emitter(lambda precision, **_: _Noise(WIDTHS[precision]))
def noise_at(builder: IRBuilder, key: Value, index: Value, precision: str) -> Value:
    """Draw for lanes that start at an even element. It costs nothing unless a store uses it."""
    return hash_elements(builder, key, index, WIDTHS[precision])


def _narrow(builder: IRBuilder, value: Value, stored: str, how: str, noise: Value | None) -> Value:
    if stored != "float64":
        value = to_precision(builder, value, vectors_of(value.type.count)[2])
    noise, paired = noise if how == "stochastic" else None, stored == BFLOAT16_PAIRS
    if STORED_AS[stored] == _INT16:
        any_nan = not paired and how != "finite"
        return to_bfloat16(builder, value, noise, paired=paired, any_nan=any_nan)
    return to_float16(builder, value, noise) if stored == "float16" else value


def emit_store(
    builder: IRBuilder, at: Value, index: Value, stored: str, lanes: Value, how: str, noise: Value
) -> None:
    """Write lanes: to nearest even unless `how` is "stochastic", and sooner if it is "finite"."""
    value = _narrow(builder, lanes, stored, how, noise)
    builder.store(value, vector_at(builder, at, index, value.type), align=1)


store = emitter()(emit_store)


@emitter()
def store_each(
    builder: IRBuilder, at: Values, index: Value, formats: str, new: Values, how: str, noise: Value
) -> None:
    """`store` for the streams of a `load_each`."""
    for row, stored in reversed(list(enumerate(formats.split()))):
        emit_store(builder, at[row], index, stored, new[row], how, noise)


def emit_rounded(builder: IRBuilder, lanes: Value, stored: str, how: str) -> Value:
    """What a load would read after a store to "nearest".

    "clear" is quicker, for lanes that hold no tie and only such NaNs as the format has.
    """
    if STORED_AS[stored] != _INT16 or (stored, how) == (BFLOAT16_PAIRS, "nearest"):
        return widen(builder, _narrow(builder, lanes, stored, how, None), stored, lanes.type)
    _, words, floats = vectors_of(lanes.type.count)
    value = to_precision(builder, lanes, floats)
    lift = every(words, 0x8000) if how == "clear" else None
    raised = _raised(builder, value, lift, any_nan=how != "clear")
    kept = builder.bitcast(builder.and_(raised, every(words, -1 << 16)), value.type)
    return builder.fpext(kept, lanes.type)


rounded = emitter(lambda lanes, **_: lanes)(emit_rounded)
