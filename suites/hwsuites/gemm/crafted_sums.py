"""Find out from crafted inputs how a product's sums were really formed.

A is all ones, so each result is the sum of a column of B. A column holds a big value, its
negative and a small one, and the small one is lost if a sum with the big one was ever rounded too
far. The product keeps its shape and layout, since those decide which kernel runs.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench.store.schema import AxisValue
from hwsuites.gemm.operands import Product

# Finite in fp16, and far from a power of two, so that adding or subtracting keeps its exponent.
_BIG = 24576.0
# For each accumulator, a value that it drops beside the big one and that the next one keeps.
_DROPPED_BY = {"bf16": 16.0, "fp16": 2.0**-2, "fp32": 2.0**-13}
# For each input format, a value that it cannot hold.
_TOO_FINE_FOR = {"bf16": 1 + 2.0**-9, "tf32": 1 + 2.0**-12}
# A tensor core adds 16 terms at once. A narrow accumulator loses the small value in both of these
# placings; the rounded end of a split can only lie within one of them.
_PLACINGS = ((0, 1, 31), (0, 16, 32))
_SHORTEST_SPLIT = 16
_MOST_SPLITS = 32
# From a sum that fits fp16 with room to spare, to one 16 times too large for it.
_LARGE_SUMS = [2.0**power for power in range(13, 21)]
_LARGE_TERMS = 32


@dataclass(frozen=True)
class Reduction:
    accumulator: str
    rounded_partials: bool
    # Roughly how many there were, if they were few and each was one stretch of the sum.
    splits: int | None
    # What fp32 inputs were rounded to, if they were.
    rounded_inputs: str | None

    def details(self) -> dict[str, AxisValue]:
        found: dict[str, AxisValue] = {"accumulator": self.accumulator}
        if self.accumulator in ("fp32", "fp64"):
            found["rounded_partials"] = self.rounded_partials
            if self.splits:
                found["splits"] = self.splits
        if self.rounded_inputs:
            found["rounded_inputs"] = self.rounded_inputs
        return found


def observed_reduction(product: Product) -> Reduction:
    k = product.a.shape[-1]
    columns: dict[tuple[object, ...], dict[int, float]] = {}
    for accumulator, small in _DROPPED_BY.items():
        for first, second, third in _PLACINGS:
            # In any order of addition, the small value meets a big one first in one of these.
            columns[accumulator, second, 0] = {first: _BIG, second: small, third: -_BIG}
            columns[accumulator, second, 1] = {first: _BIG, second: -_BIG, third: small}
    tried = [parts for parts in range(1, _MOST_SPLITS + 1) if k >= parts * _SHORTEST_SPLIT]
    for parts in tried:
        end = math.ceil(k / parts) - 1
        columns["first of", parts] = {0: _BIG, 1: _DROPPED_BY["fp16"], end: -_BIG}
    # Tiles that are dealt out in turn bring the middle of the sum back to the first partial sum.
    columns[("middle",)] = {0: _BIG, 1: _DROPPED_BY["fp16"], k // 2: -_BIG}
    if product.a.dtype == torch.float32:
        columns |= {("inputs", name): {0: value} for name, value in _TOO_FINE_FOR.items()}

    lost = _wrong_sums(product, columns)

    def drops(name: str) -> bool:
        return all({(name, second, 0), (name, second, 1)} & lost for _, second, _ in _PLACINGS)

    # If the first of n equal parts reaches over a rounding, there were more than n.
    crossed = [parts for parts in tried if ("first of", parts) in lost]
    countable = 0 < len(crossed) < len(tried) and crossed == tried[: len(crossed)]
    countable = countable and (len(crossed) == 1 or ("middle",) in lost)
    return Reduction(
        accumulator=next(filter(drops, _DROPPED_BY), "fp64"),
        rounded_partials=bool(crossed),
        splits=len(crossed) + 1 if countable else None,
        rounded_inputs=next((name for name in _TOO_FINE_FOR if ("inputs", name) in lost), None),
    )


def nonfinite_percent(product: Product) -> float:
    """On sums that begin by climbing to a large value, and end by coming back to exactly 0."""
    columns = torch.zeros(product.a.shape[-1], len(_LARGE_SUMS), dtype=torch.float64)
    columns[:_LARGE_TERMS] = torch.tensor(_LARGE_SUMS, dtype=torch.float64) / _LARGE_TERMS
    columns[-_LARGE_TERMS:] = -columns[:_LARGE_TERMS]
    result = product.summing(columns)()
    return 100 * int((~result.isfinite()).sum()) / result.numel()


def _wrong_sums(
    product: Product, columns: dict[tuple[object, ...], dict[int, float]]
) -> set[tuple[object, ...]]:
    """The columns whose sum is wrong anywhere in the result."""
    matrix = torch.zeros(product.a.shape[-1], len(columns), dtype=torch.float64)
    for index, values in enumerate(columns.values()):
        for row, value in values.items():
            matrix[row, index] = value
    result = product.summing(matrix)()
    source = torch.arange(result.shape[-1]) % len(columns)
    wrong: Tensor = (result != matrix.sum(0)[source].to(result)).flatten(0, -2).any(0)
    names = list(columns)
    return {names[index] for index in source[wrong.cpu()].unique().tolist()}
