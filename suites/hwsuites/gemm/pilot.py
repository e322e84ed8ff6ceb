"""Rough, quick timings, by which cases are sized so that a slow precision still finishes."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from hwbench.accelerators import accelerator_of
from hwbench.timing.clocks import least_seconds
from hwsuites.floats import DTYPES
from hwsuites.gemm.fp8 import quantised
from hwsuites.gemm.generations import FP8_FORMATS
from hwsuites.gemm.operands import OPERATIONS, Operation, random_product
from hwsuites.gemm.shapes import Shape

_SMALLEST, _LARGEST = 128, 8192
_LONGEST_CALL_S = 0.06
_ROUNDS = 4
_AGREEMENT = 2


def plain_product(layout: str) -> Operation:
    return Operation(torch.mm, False, layout)


def best_rates(choices: Sequence[tuple[str, Shape]], dtype: str, device: str) -> list[float]:
    """For each layout and shape, the FLOP/s of the best of a few calls, which take turns."""

    def product(layout: str, shape: Shape) -> Callable[[], object]:
        master = random_product(plain_product(layout), shape, device)
        return (
            quantised(master, dtype, fast=True)
            if dtype in FP8_FORMATS
            else master.to(DTYPES[dtype])
        )

    products = [product(*choice) for choice in choices]
    times = least_seconds(products, _ROUNDS)
    return [shape.flops / seconds for (_, shape), seconds in zip(choices, times, strict=True)]


@cache
def largest_square(layout: str, dtype: str, mode: str, device: str) -> tuple[Shape, float]:
    """The largest square product that takes a short time, and its rate. It sets the switches.

    Threads that share a core for a moment add a time slice to every call, so that a small product
    looks a hundred times as slow. A rate thus predicts the next size only if the last one bears it
    out. Otherwise that size is tried.
    """
    accelerator_of(device).set_gemm_mode(mode)
    shape = last_shape = Shape(_SMALLEST, _SMALLEST, _SMALLEST)
    last_rate = 0.0
    while True:
        (rate,) = best_rates([(layout, shape)], dtype, device)
        seconds = shape.flops / rate
        if seconds > _LONGEST_CALL_S:
            return last_shape, rate
        borne_out = last_rate / _AGREEMENT < rate < last_rate * _AGREEMENT
        if shape.m >= _LARGEST or (borne_out and 8 * seconds > _LONGEST_CALL_S):
            return shape, rate
        last_shape, last_rate = shape, rate
        shape = Shape(2 * shape.m, 2 * shape.n, 2 * shape.k)


def predicted_seconds(op: str, shape: Shape, dtype: str, device: str) -> float:
    """The same for every mode, so that a mode is never left without its baseline."""
    layout = "NT" if dtype in FP8_FORMATS else OPERATIONS[op].layout
    _, rate = largest_square(layout, dtype, "strict", device)
    return shape.flops / rate
