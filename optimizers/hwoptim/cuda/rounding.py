"""Stochastic rounding on Triton tiles, with the random numbers of `hwoptim.noise`."""

import triton
import triton.language as tl

from hwoptim.noise import MULTIPLIERS, SHIFTS

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)
_FIRST_SHIFT, _SECOND_SHIFT, _LAST_SHIFT = map(tl.constexpr, SHIFTS)


@triton.jit
def mix(value: tl.tensor) -> tl.tensor:
    """On uint32."""
    value = (value ^ (value >> _FIRST_SHIFT)) * _FIRST_MULTIPLIER
    value = (value ^ (value >> _SECOND_SHIFT)) * _SECOND_MULTIPLIER
    return value ^ (value >> _LAST_SHIFT)


@triton.jit
def noise_at(key: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """16 random bits each. `key` includes the number of the pair that the offsets start from."""
    index = offsets.to(tl.uint32)
    return (mix(key + (index >> 1)) >> (16 * (index & 1))) & 0xFFFF


@triton.jit
def round_stochastically(value: tl.tensor, DTYPE: tl.constexpr, noise: tl.tensor) -> tl.tensor:
    """A value that `DTYPE` holds exactly: the nearer neighbour is the likelier one."""
    if DTYPE.primitive_bitwidth < 32:
        value = value.to(tl.float32)
        bits = value.to(tl.uint32, bitcast=True)
        if DTYPE == tl.bfloat16:
            raised = (((bits + noise) >> 16) << 16).to(tl.float32, bitcast=True)
            value = tl.where(value == value, raised, value)
        else:
            tl.static_assert(DTYPE == tl.float16, "this format has no stochastic rounding")
            # floor(|value| / ulp + uniform) * ulp, which serves fp16's denormals as well.
            exponent = tl.maximum((bits >> 23).to(tl.int32) & 0xFF, 127 - 14)
            ulp = ((exponent - 10) << 23).to(tl.float32, bitcast=True)
            inverse = ((2 * 127 + 10 - exponent) << 23).to(tl.float32, bitcast=True)
            size = tl.floor(tl.abs(value) * inverse + (noise >> 3).to(tl.float32) * 2.0**-13) * ulp
            value = (size.to(tl.uint32, bitcast=True) | (bits >> 31 << 31)).to(
                tl.float32, bitcast=True
            )
    return value
