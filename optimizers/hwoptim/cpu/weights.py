"""Store weights with their low bits: Kahan's remainder, or the byte of a 24-bit weight."""

from llvmlite.ir import IRBuilder, Value

from hwoptim import codes
from hwoptim.cpu.callbacks import emitter
from hwoptim.cpu.lanes import llvm_function
from hwoptim.cpu.storage import (
    BFLOAT16_PAIRS,
    emit_read,
    emit_rounded,
    emit_store,
    every,
    half_of,
    spread,
    to_float16,
    to_precision,
    vector_at,
    vectors_of,
)

_DROPPED_BITS = codes.DROPPED_BITS | {BFLOAT16_PAIRS: codes.DROPPED_BITS["bfloat16"]}


@emitter(lambda lanes, **_: lanes)
def joined(builder: IRBuilder, lanes: Value, low_at: Value, index: Value, dtype: str) -> Value:
    """The 24-bit weights, from the narrow ones and the address of their low bytes."""
    octets, words, floats = vectors_of(lanes.type.count)
    stored = to_precision(builder, lanes, floats)
    low_bytes = emit_read(builder, low_at, index, octets)
    low_bytes = spread(builder, low_bytes, paired=dtype == BFLOAT16_PAIRS, signed=True)
    steps = builder.shl(low_bytes, every(words, _DROPPED_BITS[dtype] - 8))

    def moved(start: Value) -> Value:
        return builder.bitcast(builder.add(builder.bitcast(start, words), steps), floats)

    whole = moved(stored)
    if dtype == "float16":
        least, size_of = every(floats, codes.LEAST_NORMAL_FP16), llvm_function("fabs")
        lifted = builder.fsub(moved(builder.fadd(size_of(builder, stored), least)), least)
        is_normal = builder.fcmp_ordered(">=", size_of(builder, whole), least)
        lifted = llvm_function("copysign")(builder, lifted, stored)
        whole = builder.select(is_normal, whole, lifted)
    # A byte that was left beside a zero or an infinity can make a NaN of it.
    whole = builder.select(builder.fcmp_unordered("uno", whole, whole), stored, whole)
    return to_precision(builder, whole, lanes.type)


def _store_split(
    builder: IRBuilder, at: Value, low_at: Value, index: Value, dtype: str, new: Value, noise: Value
) -> None:
    """Write the narrow weights and their low bytes."""
    octets, words, floats = vectors_of(new.type.count)
    dropped, paired = _DROPPED_BITS[dtype], dtype == BFLOAT16_PAIRS
    whole = start = to_precision(builder, new, floats)
    is_nan = builder.fcmp_unordered("uno", whole, whole)
    if dtype == "float16":
        least = every(floats, codes.LEAST_NORMAL_FP16)
        size = llvm_function("fabs")(builder, whole)
        lift = builder.select(builder.fcmp_ordered("<", size, least), least, floats(None))
        start = builder.fadd(size, lift)
    draws = builder.lshr(spread(builder, noise, paired=paired), every(words, 24 - dropped))
    bits = builder.add(builder.bitcast(start, words), draws)
    nearest = builder.add(bits, every(words, 1 << dropped - 1))
    if dtype == "float16":
        size = builder.bitcast(builder.and_(nearest, every(words, -1 << dropped)), floats)
        weight = llvm_function("copysign")(builder, builder.fsub(size, lift), whole)
        weight = to_float16(builder, builder.select(is_nan, whole, weight), None)
    else:
        # The carry would turn a NaN with a full payload into a zero.
        kept = nearest if paired else builder.select(is_nan, builder.bitcast(whole, words), nearest)
        weight = half_of(builder, kept, paired=paired)
    low = half_of(builder, bits, paired=True, high=False) if paired else bits
    low_bytes = builder.trunc(builder.lshr(low, every(low.type, dropped - 8)), octets)
    for address, value in ((at, weight), (low_at, low_bytes)):
        builder.store(value, vector_at(builder, address, index, value.type), align=1)


@emitter()
def store_weights(
    builder: IRBuilder,
    at: Value,
    low_at: Value,
    index: Value,
    dtype: str,
    low_dtype: str,
    weight_update: str,
    new: Value,
    whole: Value,
    noise: Value,
) -> None:
    """Round and write `new`. Kahan's remainder is what that leaves of `whole`."""
    if weight_update == "master24":
        _store_split(builder, at, low_at, index, dtype, new, noise)
        return
    emit_store(builder, at, index, dtype, new, weight_update, noise)
    if weight_update == "kahan":
        rest = builder.fsub(whole, emit_rounded(builder, new, dtype, "nearest"))
        zero = new.type(None)
        # An infinity has no remainder.
        is_finite = builder.fcmp_ordered("==", builder.fsub(rest, rest), zero)
        rest = builder.select(is_finite, rest, zero)
        emit_store(builder, low_at, index, low_dtype, rest, "finite", noise)
