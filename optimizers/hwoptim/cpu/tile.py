"""Room on the stack, where a few blocks of lanes wait between their update and their rounding.

Codes must wait for their block's largest value. Kahan's remainder gains by it: in one loop, so many
instructions would wait for the root and the division that the CPU ran out of room for them.
"""

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value

from hwoptim.codes import BLOCK
from hwoptim.cpu.callbacks import emitter
from hwoptim.cpu.lanes import Lanes
from hwoptim.cpu.memory import CACHE_LINE
from hwoptim.cpu.storage import vector_at

TILE = 4 * BLOCK
# The rows before these are the slots'.
WEIGHT_ROW, WHOLE_ROW, INVERSES_ROW = range(3, 6)
# A row can hold float64. The odd lines keep the rows off each other's sets in the cache.
_ROW_BYTES = 8 * TILE + 11 * CACHE_LINE
TILE_BYTES = (INVERSES_ROW + 1) * _ROW_BYTES


def row_at(builder: IRBuilder, tile: Value, row: int) -> Value:
    return builder.add(tile, tile.type(row * _ROW_BYTES))


def place(builder: IRBuilder, tile: Value, row: int, index: Value, vector: ir.VectorType) -> Value:
    within = builder.and_(index, index.type(TILE - 1))
    return vector_at(builder, row_at(builder, tile, row), within, vector)


@emitter()
def hold(builder: IRBuilder, tile: Value, row: int, index: Value, lanes: Value) -> None:
    builder.store(lanes, place(builder, tile, row, index, lanes.type), align=1)


@emitter(lambda precision, **_: Lanes(precision))
def held(builder: IRBuilder, tile: Value, row: int, index: Value, precision: str) -> Value:
    return builder.load(place(builder, tile, row, index, Lanes(precision).vector), align=1)
