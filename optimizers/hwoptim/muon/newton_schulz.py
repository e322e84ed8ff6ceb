"""The Newton-Schulz iteration, which takes a matrix's singular values towards 1.

A step is X = P @ X, where P = a + b * R + c * R @ R and R = X @ X.T, the Gram matrix. The next R is
P @ R @ P, so a *run* of steps needs the wide X only twice: for its first R, and to be multiplied by
the product of its Ps. But each step of a run magnifies the rounding of that R by a * a, about 12,
so runs are as short as the products' precision demands. All the square products are symmetric.

Source for runs: the Gram Newton-Schulz of github.com/Dao-AILab/gram-newton-schulz.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

USUAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# Of a symmetric product, only the strips up to the diagonal are formed, and mirrored. Narrower or
# more strips, or a smaller matrix, would lose to smaller products what they save in arithmetic.
_STRIP_ON_A_CPU, _STRIP_IN_16_BITS, _STRIP_ELSEWHERE = 128, 384, 2048
_MOST_STRIPS, _SIDE_FOR_STRIPS, _THREADS_FOR_A_STRIP = 8, 512, 8
# A run has more products than its steps alone. Below these sizes, that outweighs their arithmetic.
_SIDE_FOR_RUNS, _ELEMENTS_FOR_RUNS_ON_A_CPU = 384, 8192
_CPU_FEATURES_FOR_BF16 = ("avx512_bf16", "amx_bf16", "bf16")


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Choose by the hardware's features. A trial could differ after a resume, or on a peer."""
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_multiplies_bf16() else torch.float32
    if device.type == "cuda" and not torch.version.hip:
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    return torch.bfloat16


def _cpu_multiplies_bf16() -> bool:
    """Whether it has such instructions, and oneDNN, which alone uses them."""
    if not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, _CPU_FEATURES_FOR_BF16))
    return torch.cpu._is_avx512_bf16_supported()


class Scratch:
    """Memory that the batches of one step use in turn. A CPU takes a fault for each fresh page."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def take(self, use: str, shape: Sequence[int], dtype: torch.dtype, on: torch.device) -> Tensor:
        """Give a tensor that is valid until the next call for the same `use`."""
        key, count = (use, dtype, on), math.prod(shape)
        if key not in self._blocks or len(self._blocks[key]) < count:
            self._blocks.pop(key, None)
            self._blocks[key] = torch.empty(count, dtype=dtype, device=on)
        return self._blocks[key][:count].view(shape)


class Iteration:
    """The products that orthogonalise matrices of one shape, on one device."""

    def __init__(
        self,
        shape: Sequence[int],
        device: torch.device,
        dtype: torch.dtype | str = "auto",
        coefficients: Sequence[float] = USUAL_COEFFICIENTS,
        steps: int = 5,
        eps: float = 1e-7,
    ) -> None:
        self.dtype = fastest_dtype(device) if isinstance(dtype, str) else dtype
        self._coefficients, self._eps = coefficients, eps
        self._side, self._length = sorted(shape)
        self._strips = _strips(self._side, self.dtype, device)
        self.runs = [1] * steps
        is_large = self._side >= _SIDE_FOR_RUNS
        if device.type == "cpu" and self.dtype.itemsize > 2:
            is_large = math.prod(shape) >= _ELEMENTS_FOR_RUNS_ON_A_CPU
        # Other coefficients may leave no room for a singular value that overshoots.
        if is_large and tuple(coefficients) == USUAL_COEFFICIENTS:
            runs = _runs(steps, _longest_run(self.dtype, device, is_auto=isinstance(dtype, str)))
            if self._flops_of(runs) < 0.95 * self.flops:
                self.runs = runs

    @property
    def flops(self) -> int:
        """The operations in one matrix's products."""
        return self._flops_of(self.runs)

    def _flops_of(self, runs: list[int]) -> int:
        formed = sum(stop * (stop - start) for start, stop in self._strips)
        wide = len(runs) * (formed + self._side**2) * self._length
        return 2 * (wide + sum(4 * steps - 3 for steps in runs) * formed * self._side)

    def orthogonalise(self, matrices: Tensor, scratch: Scratch | None = None) -> Tensor:
        """Iterate on a contiguous batch, and overwrite it. The result is laid out alike.

        The batch is normalised in its own dtype, so its values need not lie in the products' range.
        """
        take = (scratch or Scratch()).take
        # By rows first: in one sum of millions of squares, a CPU loses three of fp32's digits.
        norms = torch.linalg.vector_norm(matrices, dim=2, keepdim=True)
        norms = torch.linalg.vector_norm(norms, dim=1, keepdim=True)
        x = matrices.div_(norms.clamp_(min=self._eps))
        if x.dtype != self.dtype:
            x = take("narrowed", x.shape, self.dtype, x.device).copy_(x)
        # A tall matrix is multiplied from the other side, which saves transposing it.
        is_tall = x.shape[1] > x.shape[2]
        # A batch of one would miss the libraries' best kernels.
        x = x[0] if len(x) == 1 else x
        spare = take("iterate", x.shape, self.dtype, x.device)
        shape = 4 if self.has_long_runs else 2, *x.shape[:-2], self._side, self._side
        gram, *squares = take("squares", shape, self.dtype, x.device)
        for number, steps in enumerate(self.runs, 1):
            wide = x.mT if is_tall else x
            self._symmetric(wide, wide.mT, gram)
            if steps > 1 and number < len(self.runs) and self.dtype == torch.bfloat16:
                # Where a few rows dominate, an R that was rounded down could overshoot. So its
                # diagonal goes up by its last bit.
                diagonal = gram.diagonal(dim1=-2, dim2=-1)
                diagonal.add_(diagonal, alpha=2**-8)
            factor, beta = self._factor(steps, gram, *squares)
            left, right = (x, factor.mT) if is_tall else (factor, x)
            x, spare = _product(left, right, spare, x, beta), x
        return x.view(matrices.shape)

    @property
    def has_long_runs(self) -> bool:
        return any(steps > 1 for steps in self.runs)

    def _factor(self, steps: int, gram: Tensor, *squares: Tensor) -> tuple[Tensor, float]:
        """Give the product of a run's Ps, as a matrix and a number that its diagonal lacks."""
        a, b, c = self._coefficients
        # This is P without its a, which would take the low bits of the diagonal.
        polynomial = self._symmetric(gram, gram, squares[0], gram, b, c)
        if steps == 1:
            return polynomial, a
        _, factor, spare = squares
        # A CPU would round a plain number to 16 bits before adding it.
        wide_a = gram.new_full((1,), a, dtype=torch.promote_types(self.dtype, torch.float32))
        factor.copy_(polynomial).diagonal(dim1=-2, dim2=-1).add_(wide_a)
        # Rounding leaves these not quite symmetric, so each transposition matters.
        for _ in range(steps - 1):
            self._symmetric(polynomial, gram, spare, gram, a)
            self._symmetric(spare, polynomial.mT, gram, spare, a)
            self._symmetric(gram, gram, polynomial, gram, b, c)
            factor, spare = self._symmetric(polynomial, factor, spare, factor, a), factor
        return factor, 0

    def _symmetric(
        self,
        left: Tensor,
        right: Tensor,
        out: Tensor,
        addend: Tensor | None = None,
        beta: float = 0,
        alpha: float = 1,
    ) -> Tensor:
        """Form beta * addend + alpha * left @ right, which is known to be symmetric."""
        addend = out if addend is None else addend
        if len(self._strips) == 1:
            return _product(left, right, out, addend, beta, alpha)
        if out.is_cpu and out.ndim == 3:
            for each in zip(left, right, out, addend, strict=True):
                self._symmetric(*each, beta, alpha)
            return out
        for start, stop in self._strips:
            above, own = left[..., :stop, :], right[..., start:stop]
            strip, added = out[..., :stop, start:stop], addend[..., :stop, start:stop]
            if out.is_cpu and out.itemsize == 2:
                above, own, found = _without_gaps(above), _without_gaps(own), out.new_empty(0)
                strip.copy_(_product(above, own, found, added, beta, alpha))
            else:
                _product(above, own, strip, added, beta, alpha)
            out[..., start:stop, :start] = strip[..., :start, :].mT
        return out


def _strips(side: int, dtype: torch.dtype, device: torch.device) -> list[tuple[int, int]]:
    """Where each strip of a symmetric product starts and stops."""
    if side < _SIDE_FOR_STRIPS:
        return [(0, side)]
    width = _STRIP_ELSEWHERE
    if device.type == "cpu":
        width = _STRIP_IN_16_BITS if dtype.itemsize == 2 else _STRIP_ON_A_CPU
        width *= max(1, torch.get_num_threads() // _THREADS_FOR_A_STRIP)
    count = min(max(1, side // width), _MOST_STRIPS)
    # Vector units and tensor cores want them aligned.
    return list(pairwise([*(side * index // count // 16 * 16 for index in range(count)), side]))


def _longest_run(dtype: torch.dtype, device: torch.device, *, is_auto: bool) -> int:
    """The most steps in the last run, for a result that is no less exact than torch's in bf16."""
    # These three switches make a dtype's products coarser than its name.
    backends: Any = torch.backends
    if dtype == torch.bfloat16:
        rounds_sums = backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        return 1 if rounds_sums and device.type != "cpu" else 2
    if dtype == torch.float16 and backends.cuda.matmul.allow_fp16_accumulation:
        return 1
    if device.type == "cpu" and not is_auto and backends.mkldnn.matmul.fp32_precision == "bf16":
        return 1
    # Three suit TF32, and keep most of the digits for which fp32 is asked by name. "auto" is fp32
    # only on hardware without TF32, but a dispatch mode may emulate that.
    is_exact = dtype == torch.float32 and is_auto and not torch._C._len_torch_dispatch_stack()
    return 5 if is_exact else 3


def _runs(steps: int, longest: int) -> list[int]:
    """Split the steps. A singular value over 1.26 diverges, and a sound one reaches 1.20.

    So only the last run may err freely. The first may have two steps, as its R has a norm of 1 at
    most, and so rounds less than the later ones.
    """
    last = min(steps, longest)
    first = min(steps - last, longest, 2)
    return [run for run in (first, *[1] * (steps - first - last), last) if run]


def _product(
    left: Tensor, right: Tensor, out: Tensor, addend: Tensor, beta: float, alpha: float = 1
) -> Tensor:
    """With `out`, autocast leaves the dtype alone."""
    if beta == 0 and alpha == 1:
        return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out=out)
    add_product = torch.addmm if left.ndim == 2 else torch.baddbmm
    return add_product(addend, left, right, beta=beta, alpha=alpha, out=out)


def _without_gaps(part: Tensor) -> Tensor:
    """Copy it in the same order. For oneDNN torch would do so, but with a slow transposition."""
    return part.contiguous() if part.stride(1) == 1 else part.T.contiguous().T
