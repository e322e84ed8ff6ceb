"""Judge a product against float64, and find out from crafted inputs how its sums were formed.

In those, A is all ones, so each result is the sum of a column of B. A column holds a big value, its
negative and a small one, and the small one is lost if a sum with the big one was ever rounded too
far. The product keeps its shape and layout, since those decide which kernel runs.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbench.store.schema import AxisValue
from hwoptim.formats import format_of
from hwsuites.floats import roundoff, ulp
from hwsuites.gemm.operands import Product

_SAMPLED = 128
_SAMPLED_BATCHES = 3
# Long sums get fewer rows and columns, so that the float64 copies stay small.
_MOST_ELEMENTS = 1 << 23
_TF32_ROUNDOFF = 2.0**-11
# The error of one value may be this many times the typical one.
_OUTLIER = 6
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


class Reference:
    """The exact product of the operands as they are stored, so the error is the kernel's alone."""

    def __init__(self, product: Product) -> None:
        a, b = _batched(product.a), _batched(product.b)
        self._k = a.shape[-1]
        most = min(_SAMPLED, _MOST_ELEMENTS // self._k)
        batches = _spread(a.shape[0], _SAMPLED_BATCHES, a.device)[:, None]
        rows, columns = _spread(a.shape[1], most, a.device), _spread(b.shape[2], most, a.device)
        self._sample = batches[..., None], rows[:, None], columns
        a, b = a[batches, rows].double(), b.mT[batches, columns].double().mT
        bias = product.bias[columns].double()
        if product.a.dtype == torch.float64:
            # Its own rounding would be as large as the error. The leading bits multiply exactly.
            a_high, b_high = _leading_bits(a), _leading_bits(b)
            bias_high = (bias * 2**15).round() / 2**15
            rest = a_high @ (b - b_high) + (a - a_high) @ b + (bias - bias_high)
            self._terms = [a_high @ b_high + bias_high, rest]
        else:
            self._terms = [a @ b + bias]
        self._exact = sum(self._terms[1:], self._terms[0])

    def relative_error(self, result: Tensor) -> float:
        return float(self._error(result).norm() / self._exact.norm())

    def distance_to(self, other: "Reference") -> float:
        """The relative error of another exact product of the same shape."""
        return float((other._exact - self._exact).norm() / self._exact.norm())

    def _error(self, result: Tensor) -> Tensor:
        error = _batched(result)[self._sample].double()
        for term in self._terms:
            error = error - term
        return error

    def judge(self, result: Tensor, mode: str, allowance: float = 0) -> dict[str, float]:
        """The error, or an AssertionError if it is more than the mode's rounding explains."""
        found, error, exact = _batched(result)[self._sample], self._error(result), self._exact
        typical = exact.square().mean().sqrt()
        relative = self.relative_error(result)
        worst = float((error.abs() / (exact.abs() + _OUTLIER * typical)).max())
        bound = error_bound(result.dtype, mode, self._k) + allowance
        if not (relative <= bound and worst <= bound and result.isfinite().all()):
            raise AssertionError(
                f"the relative error is {relative:.2g} ({worst:.2g} in the worst value), and "
                f"{int((~result.isfinite()).sum())} values are not finite: "
                f"the rounding of {mode} explains {bound:.2g}"
            )
        # Where terms cancel, a unit in the last place of the result itself would be tiny.
        units = error.abs() / ulp(exact.abs().clamp(min=typical), result.dtype)
        return {
            "rel_error": relative,
            "max_error_ulp": float(units.max()),
            "torch_tolerance_holds": _is_close_for_torch(found, exact.to(result.dtype)),
        }


def error_bound(dtype: torch.dtype, mode: str, k: int) -> float:
    """For the relative error on random inputs, where N roundings add up to about 0.3 sqrt(N).

    The worst case, N roundings in one direction, would let a 16-bit product be anything.
    """
    unit, wide = roundoff(dtype), roundoff(torch.promote_types(dtype, torch.float32))
    bound = 3 * unit + math.sqrt(k) * wide
    if format_of(dtype).is_narrow or mode == "tf32":
        # Tensor cores truncate their accumulator, which does add up in one direction.
        bound += k / 4 * wide
    extra = {
        "tf32": 3 * _TF32_ROUNDOFF,
        # Up to 256 partial sums, added in 16 bits.
        "reduced": 3 * unit,
        "16-bit-accumulation": 0.4 * math.sqrt(k) * unit,
    }
    return bound + extra.get(mode, 0)


def _batched(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor[None]


def _spread(count: int, most: int, device: torch.device) -> Tensor:
    """Indices with the first and the last among them, where the edge tiles are."""
    taken = min(count, most)
    return torch.arange(taken, device=device) * (count - 1) // max(taken - 1, 1)


def _leading_bits(values: Tensor) -> Tensor:
    """15 of them: products of two, and a million of those added up, fit in 53 bits."""
    scale = 2.0 ** (15 - math.ceil(math.log2(float(values.abs().max()))))
    return (values * scale).round() / scale


def _is_close_for_torch(found: Tensor, wanted: Tensor) -> bool:
    try:
        torch.testing.assert_close(found, wanted)
    except AssertionError:
        return False
    return True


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
