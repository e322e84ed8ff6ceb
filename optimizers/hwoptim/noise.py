"""The random numbers of stochastic rounding, as a function of where and when they are used.

Elements 2i and 2i + 1 of a tensor get the low and the high half of `mix(step_key + i)`. So no
generator has state, and neither threads nor back ends can change the result. These functions work
on Python's integers, on int64 tensors and under Numba.

Row-wise Adagrad's function is given no step count. A row's key is `step_key(key, row, step)` with
the bits of its new accumulator for `step`. Where the accumulator is too large to move, the update's
`turn` and the entry's position are added, or the row would draw the same numbers for ever.
"""

from typing import Any

# MurmurHash3's finaliser (Austin Appleby, public domain).
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
SHIFTS = (16, 13, 16)
_WORD = 0xFFFFFFFF


def mix(value: Any) -> Any:
    value = value & _WORD
    value = (value ^ (value >> SHIFTS[0])) * MULTIPLIERS[0] & _WORD
    value = (value ^ (value >> SHIFTS[1])) * MULTIPLIERS[1] & _WORD
    return value ^ (value >> SHIFTS[2])


def group_key(seed: int, group: int) -> int:
    key: int = mix(mix(mix(seed) + (seed >> 32)) + group)
    return key


def step_key(key: Any, position: Any, step: Any) -> Any:
    """For the parameter at `position` in the group that has `key`."""
    return mix(mix(key + position) + step)
