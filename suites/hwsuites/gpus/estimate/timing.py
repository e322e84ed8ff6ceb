"""Price each operation of a step at a device's rates. docs/gpus.md gives the reasons."""

import math
from typing import NamedTuple

import numpy as np

from hwoptim.formats import FORMATS
from hwsuites.convergence.recipes import Recipe
from hwsuites.gemm.shapes import Shape
from hwsuites.gpus.estimate.devices import Basis, Filling, Products, Target
from hwsuites.gpus.estimate.step import Kernels, Operation, Step, Work, state_bytes


class Range(NamedTuple):
    low: float
    high: float


class _GpuCase(NamedTuple):
    """One end of a GPU's range. The factors multiply a time."""

    product: dict[Basis, float]
    # For 16-bit rows that do not start at multiples of 16 bytes, as with GPT-2's 50,257 words.
    unaligned: float
    # Fused attention, against a matrix product of as many FLOPs.
    flash_attention: float
    other_attention: float
    stream: float
    # What Python and torch take to issue an operation.
    call_s: float


_BEST = _GpuCase({Basis.OWN: 0.95, Basis.PUBLISHED: 0.95, Basis.VENDOR: 0.85}, 2, 1.2, 2, 0.9, 5e-6)
_WORST = _GpuCase({Basis.OWN: 1.2, Basis.PUBLISHED: 1.25, Basis.VENDOR: 1.4}, 4, 2.5, 4, 1.5, 14e-6)
# The shortest kernels in the published times.
_KERNEL_S = 2.5e-6

# Other work on the machine only ever slows a CPU, so its range lies mostly above the sum.
_CPU_RANGE = Range(0.92, 1.46)
_CPU_CALL_S = 8e-6
_CPU_ATTENTION = 1.5
# A thread's time for an element that takes arithmetic, such as an exponential.
_CPU_ELEMENT_S = 0.5e-9
# glibc maps every block of this size afresh, and the system then zeroes each page at first touch.
_MAPPED_BYTES = 32 << 20
# `filling` gets the same pages back at once. A step's have lain free for longer, and took one to
# three times as long in a virtual machine, whose host takes free pages away.
_COLD_PAGES = 2
# For runs that lack `filling`: a thread's time for a page, and one random draw's.
_PAGE_FAULT_S_PER_BYTE, _MOST_FAULTING_THREADS, _DRAW_S = 3e-6 / 4096, 8, 8e-9

# A timed product stands for those whose sizes are within this factor of its own.
_NEAR = 2.5


def step_seconds(step: Step, recipe: Recipe, target: Target) -> Range:
    update = _update_seconds(step.parameters, recipe, target)
    if target.is_host:
        passes = sum(n * _on_a_cpu(op, recipe, target) for op, n in step.operations.items())
        return Range(*((passes + update) * end for end in _CPU_RANGE))
    best, worst = update * _BEST.stream, update * _WORST.stream
    for operation, count in step.operations.items():
        low, high = _on_a_gpu(operation, recipe, target)
        best, worst = best + count * low, worst + count * high
    # At best the host issues work while the card runs it. At worst each waits at times.
    calls = step.operations.total()
    return Range(max(best, calls * _BEST.call_s), math.hypot(worst, calls * _WORST.call_s))


def _on_a_cpu(operation: Operation, recipe: Recipe, target: Target) -> float:
    threads, rates = max(target.threads, 1), _rates_for(operation, recipe, target)
    streaming = operation.bytes_moved / target.bytes_per_s
    arithmetic = operation.elements * _CPU_ELEMENT_S / threads
    filling = target.filling or Filling(
        _PAGE_FAULT_S_PER_BYTE / min(threads, _MOST_FAULTING_THREADS), _DRAW_S
    )
    mapped = operation.new_bytes if operation.new_bytes >= _MAPPED_BYTES else 0
    faults = _COLD_PAGES * mapped * filling.new_byte_s
    match operation.work:
        case Work.PRODUCT:
            work = _product_seconds(operation, rates, target)
        case Work.ATTENTION:
            work = _CPU_ATTENTION * operation.flops / rates.flop_per_s + streaming + 4 * arithmetic
        case Work.RANDOM:
            work = operation.elements * filling.draw_s
        case _:
            work = streaming + arithmetic
    return _CPU_CALL_S + work + faults


def _on_a_gpu(operation: Operation, recipe: Recipe, target: Target) -> Range:
    if operation.work is Work.NOTHING:
        return Range(0, 0)
    rates, ends = _rates_for(operation, recipe, target), (_BEST, _WORST)
    streaming = _KERNEL_S + operation.bytes_moved / target.bytes_per_s
    if operation.work is Work.PRODUCT:
        seconds = _product_seconds(operation, rates, target)
        is_slowed = operation.is_narrow and not operation.is_aligned
        factors = (e.product[rates.basis] * (e.unaligned if is_slowed else 1) for e in ends)
        return Range(*(seconds * factor for factor in factors))
    if operation.work is Work.ATTENTION:
        is_flash = operation.is_narrow and target.kernels is Kernels.GPU
        seconds = operation.flops / rates.flop_per_s
        factors = (e.flash_attention if is_flash else e.other_attention for e in ends)
        return Range(*(streaming + seconds * factor for factor in factors))
    return Range(*(streaming * end.stream for end in ends))


def _rates_for(operation: Operation, recipe: Recipe, target: Target) -> Products:
    """A 16-bit recipe has some products in fp32, as in attention that no kernel fuses."""
    is_wide = FORMATS[recipe.products].is_narrow and not operation.is_narrow
    return target.products["fp32" if is_wide else recipe.products]


def _product_seconds(operation: Operation, rates: Products, target: Target) -> float:
    """The roofline's time, corrected by what the nearest product that was timed really took."""

    def roofline(flops: float, bytes_moved: float) -> float:
        seconds = flops / rates.flop_per_s + bytes_moved / target.bytes_per_s
        return seconds if target.is_host else seconds + _KERNEL_S

    seconds, shape = roofline(operation.flops, operation.bytes_moved), operation.shape
    if shape is None or not len(rates.timed):
        return seconds
    distances = np.abs(np.log(rates.timed[:, :4] / (shape.batch or 1, *shape[:3]))).sum(axis=1)
    if distances.min() > math.log(_NEAR):
        return seconds
    batch, m, n, k, took = rates.timed[distances.argmin()]
    nearest = Shape(int(m), int(n), int(k), int(batch))
    bytes_moved = operation.bytes_moved * nearest.elements / shape.elements
    return seconds * float(took) / roofline(nearest.flops, bytes_moved)


def _update_seconds(parameters: int, recipe: Recipe, target: Target) -> float:
    weight = FORMATS[recipe.weights].itemsize
    # GradScaler reads and rewrites every gradient.
    scaling = 2 * weight / target.bytes_per_s if recipe.scaled else 0
    # The update reads the gradient, and reads and writes the weight and its state.
    moved = 3 * weight + 2 * state_bytes(recipe)
    impl = "hwoptim" if recipe.needs_hwoptim else "torch-fused"
    if rate := target.updates_per_s.get((impl, recipe.weights)):
        # The timed step had both moments in the weight's format, which makes seven such moves.
        return parameters * (moved / (7 * weight) / rate + scaling)
    return parameters * (moved / target.bytes_per_s + scaling)
