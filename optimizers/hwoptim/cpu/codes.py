"""The 8-bit state of `hwoptim.codes` on SIMD lanes.

New slots wait in a `tile` until their block's largest value is known.
Lanes have the order of the weights' storage format, which each function takes as `w_as`.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba.core import cgutils

from hwoptim import codes
from hwoptim.cpu.callbacks import emitter
from hwoptim.cpu.lanes import INT32, Lanes, broadcast, llvm_function
from hwoptim.cpu.memory import CACHE_LINE, Values
from hwoptim.cpu.storage import (
    BFLOAT16_PAIRS,
    emit_read,
    every,
    from_bfloat16,
    half_of,
    lanes_for_each,
    spread,
    to_precision,
    vector_at,
    vectors_of,
)
from hwoptim.cpu.tile import INVERSES_ROW, TILE, place, row_at

_SHORT, _FLOAT = ir.IntType(16), ir.FloatType()
_SIGN, _SIZE, _QUIET_NAN = 1 << 31, (1 << 31) - 1, 0x7FC00000


def _larger(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.icmp_signed(">", left, right), left, right)


def _smaller(builder: IRBuilder, left: Value, right: Value) -> Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def _scale_at(builder: IRBuilder, address: Value, index: Value) -> Value:
    block = builder.lshr(index, index.type(codes.BLOCK_SHIFT))
    return builder.gep(builder.inttoptr(address, _FLOAT.as_pointer()), [block])


def _decode(builder: IRBuilder, coded: Value, scale: Value, *, signed: bool, paired: bool) -> Value:
    _, words, floats = vectors_of(coded.type.count)
    # A level is a bfloat16, so pairs make it in half as many registers.
    kind = ir.VectorType(_SHORT, words.count) if paired else words
    lacks = 32 - kind.element.width

    def as_floats(bits: Value) -> Value:
        if paired:
            return from_bfloat16(builder, bits, paired=True)
        return builder.bitcast(bits, floats)

    whole = sizes = (builder.sext if signed else builder.zext)(coded, kind)
    if signed:
        sizes = _larger(builder, whole, builder.neg(whole))
    bits = builder.shl(sizes, every(kind, codes.CODE_SHIFT - lacks))
    levels = as_floats(builder.add(bits, every(kind, codes.ONE >> lacks)))
    scales = broadcast(builder, scale, floats.count)
    value = llvm_function("fmuladd")(builder, levels, scales, builder.fneg(scales))
    if not signed:
        return value
    sign = builder.and_(builder.bitcast(as_floats(whole), words), every(words, _SIGN))
    return builder.bitcast(builder.or_(builder.bitcast(value, words), sign), floats)


@emitter(lanes_for_each)
def decode_each(
    builder: IRBuilder,
    at: Values,
    scales_at: Values,
    index: Value,
    formats: str,
    precision: str,
    w_as: str,
) -> Values:
    """`storage.load_each` for codes, with the address of each stream's scales."""
    values, vector, paired = [], Lanes(precision).vector, w_as == BFLOAT16_PAIRS
    for row, dtype in enumerate(formats.split()):
        coded = emit_read(builder, at[row], index, vectors_of(vector.count)[0])
        scale = builder.load(_scale_at(builder, scales_at[row], index), align=1)
        value = _decode(builder, coded, scale, signed=dtype == "int8", paired=paired)
        values.append(to_precision(builder, value, vector))
    return values


@emitter()
def clear_payloads(builder: IRBuilder, scales_at: Values, index: Value) -> None:
    """Clear the low bits of a block's scale if it is NaN, as pairs need. A GPU sets them all."""
    for address in scales_at:
        at = _scale_at(builder, address, index)
        scale = builder.load(at, align=1)
        with builder.if_then(builder.fcmp_unordered("uno", scale, scale), likely=False):
            builder.store(builder.bitcast(INT32(_QUIET_NAN), _FLOAT), at, align=1)


def _inverse_at(builder: IRBuilder, tile: Value, row: int, index: Value) -> Value:
    start = builder.add(row_at(builder, tile, INVERSES_ROW), tile.type(row * CACHE_LINE))
    return _scale_at(builder, start, builder.and_(index, index.type(TILE - 1)))


def _sizes(builder: IRBuilder, bits: Value, dtype: str) -> Value:
    return builder.and_(bits, every(bits.type, _SIZE)) if dtype == "int8" else bits


@emitter()
def hold_each(builder: IRBuilder, tile: Value, index: Value, formats: str, new: Values) -> None:
    floats = vectors_of(new[0].type.count)[2]
    for row in range(len(formats.split())):
        value = to_precision(builder, new[row], floats)
        builder.store(value, place(builder, tile, row, index, floats), align=1)


@emitter()
def scale_each(
    builder: IRBuilder, tile: Value, scales_at: Values, index: Value, formats: str
) -> None:
    """Store the scales of the block that begins at `index`, all of which the tile must hold."""
    words = vectors_of(codes.BLOCK)[1]
    name = f"llvm.vector.reduce.umax.v{words.count}i32"
    greatest = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, [words]), name)
    for row, dtype in enumerate(formats.split()):
        bits = builder.load(place(builder, tile, row, index, words), align=1)
        # Sizes are ordered as their bits are. Those of a NaN are the largest, so it wins.
        top = builder.call(greatest, [_sizes(builder, bits, dtype)])
        largest, least = builder.bitcast(top, _FLOAT), _FLOAT(codes.LEAST_PEAK)
        largest = builder.select(builder.fcmp_ordered(">", least, largest), least, largest)
        peak, scale_at = _FLOAT(codes.PEAKS[dtype]), scales_at[row]
        builder.store(builder.fdiv(peak, largest), _inverse_at(builder, tile, row, index))
        builder.store(builder.fdiv(largest, peak), _scale_at(builder, scale_at, index), align=1)


def _to_bytes(builder: IRBuilder, whole: Value, dtype: str) -> Value:
    """Narrow them with saturation, which unlike wrapping needs no mask on x86."""
    least = -128 if dtype == "int8" else 0
    whole = _larger(builder, whole, every(whole.type, least))
    whole = _smaller(builder, whole, every(whole.type, least + 255))
    return builder.trunc(whole, vectors_of(whole.type.count)[0])


@emitter()
def encode_each(
    builder: IRBuilder,
    tile: Value,
    codes_at: Values,
    index: Value,
    formats: str,
    noise: Value,
    w_as: str,
) -> None:
    """Store the codes of the lanes at `index`, whose block has been scaled."""
    (octets, words, floats), paired = vectors_of(noise.type.count), w_as == BFLOAT16_PAIRS
    lift = builder.shl(spread(builder, noise, paired=paired), every(words, codes.NOISE_SHIFT))
    lift = builder.add(lift, every(words, codes.NOISE_MIDDLE - codes.ONE))

    def in_order(bits: Value) -> Value:
        return half_of(builder, bits, paired=True) if paired else bits

    for row, dtype in enumerate(formats.split()):
        bits = builder.load(place(builder, tile, row, index, words), align=1)
        sizes = builder.bitcast(_sizes(builder, bits, dtype), floats)
        inverse = builder.load(_inverse_at(builder, tile, row, index))
        inverses = broadcast(builder, inverse, words.count)
        levels = llvm_function("fmuladd")(builder, sizes, inverses, every(floats, 1.0))
        whole = in_order(builder.add(builder.bitcast(levels, words), lift))
        whole = builder.ashr(whole, every(whole.type, codes.CODE_SHIFT - 16 * paired))
        if dtype == "int8":
            is_negative = builder.icmp_signed("<", in_order(bits), whole.type(None))
            whole = builder.select(is_negative, builder.neg(whole), whole)
        else:
            least = _smaller(builder, bits, every(words, 1))
            least = half_of(builder, least, paired=True, high=False) if paired else least
            whole = _larger(builder, whole, least)
        at = vector_at(builder, codes_at[row], index, octets)
        builder.store(_to_bytes(builder, whole, dtype), at, align=1)
