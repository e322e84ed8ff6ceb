"""The two encodings that take one byte for each element. These constants import no torch.

8-bit state. A slot is cut into blocks, in the order in which a kernel walks it, and each block has
one fp32 scale. An element is `sign(code) * (level(|code|) - 1) * scale`. The levels are the floats
from 1 upwards that have four bits after the point: 1, 17/16, ..., 31/16, 2, 34/16, and so on. So a
code is eight bits cut out of an fp32 number, and neither direction needs a table or a search. The
scale gives the block's largest element the largest code, and so keeps that element exact.

Codes are rounded stochastically: to nearest, a second moment could never decay by 0.1% a step. One
that is positive never gets code 0, because a step divides by its root.

A block keeps its full precision while its largest moment is above 1e-30. A NaN or an infinity stays
in its block's scale, so from the next step all of that block's moments are NaN.

24-bit weights. The weight is rounded stochastically to eight bits more than its format has, and
that is rounded to the format, ties away from zero. The signed byte holds the difference in size.
"""

from functools import cache
from typing import NamedTuple

BLOCK_SHIFT = 7
BLOCK = 1 << BLOCK_SHIFT
# Below this many elements a tensor keeps fp32 slots: biases and gains are few, and sensitive.
SMALLEST_CODED = 4096

# In the bits of an fp32 number: where a code begins, and the first level.
CODE_SHIFT, ONE = 19, 0x3F800000
# A block's largest element counts as at least this, so that no scale or value is a denormal.
LEAST_PEAK = 2.0**-100
# 16 random bits fill the top of what a code drops. The half below them keeps the last bits of the
# arithmetic from moving a value that is already on a level.
NOISE_SHIFT = CODE_SHIFT - 16
NOISE_MIDDLE = 1 << NOISE_SHIFT - 1

# How many of fp32's bits each narrow format lacks. Below its least normal number fp16's steps stop
# shrinking, so such a weight is lifted by that number while its bits are counted.
DROPPED_BITS = {"bfloat16": 16, "float16": 13}
LEAST_NORMAL_FP16 = 2.0**-14

# The dtype of a slot's codes, by its role.
CODE_DTYPES = {"first moment": "int8", "second moment": "uint8"}
# The largest element of a block, in scales: the level of the largest code, less 1.
PEAKS = {"int8": 247.0, "uint8": 63487.0}
# The order in memory of the dimensions that the blocks were cut along. It is always there, and is
# a whole number, since torch.distributed.checkpoint loads only such keys.
ORDER_KEY = "block_order"


class CodedKeys(NamedTuple):
    """A coded slot's keys. Under the slot's key, torch would take the codes for moments."""

    codes: str
    scales: str


@cache
def keys_of(slot: str) -> CodedKeys:
    return CodedKeys(f"{slot}_codes", f"{slot}_scales")


def block_count(elements: int) -> int:
    return -(-elements // BLOCK)


def slot_bytes(elements: int) -> int:
    """What one slot of a tensor takes in a group with 8-bit state."""
    return elements + 4 * block_count(elements) if elements >= SMALLEST_CODED else 4 * elements
