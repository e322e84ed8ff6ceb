"""Made-up steps, each so large in one kind of work that its time can be worked out by hand."""

from collections import Counter

import numpy as np
import pytest

from hwsuites.convergence.recipes import RECIPES
from hwsuites.gemm.shapes import Shape
from hwsuites.gpus.estimate.devices import Basis, Filling, Products, Target
from hwsuites.gpus.estimate.step import Kernels, Operation, Step, Work
from hwsuites.gpus.estimate.timing import step_seconds

CUBE = Shape(10_000, 10_000, 10_000)
PRODUCT = Operation(Work.PRODUCT, flops=2 * 10**12, shape=CUBE)


def device(kernels, timed=(), **changes):
    """1 TFLOP/s in fp32, 10 in bf16, and 100 GB/s."""
    timed = np.array(timed, float).reshape(-1, 5)
    products = {"fp32": Products(Basis.OWN, 1e12, timed), "bf16": Products(Basis.OWN, 1e13)}
    return Target("made-up", (), 1 << 30, kernels, 1e11, products, threads=2, **changes)


def seconds(target, operations, recipe="fp32", parameters=0):
    return step_seconds(Step(parameters, 0, Counter(operations), False), RECIPES[recipe], target)


def is_around(span, expected, widest=1.7):
    return span.low < expected < span.high < widest * span.low


@pytest.mark.parametrize("kernels", [Kernels.CPU, Kernels.GPU])
@pytest.mark.parametrize(
    ("operations", "recipe", "expected"),
    [
        ({PRODUCT: 3}, "fp32", 6),
        ({PRODUCT._replace(is_narrow=True): 1}, "bf16-autocast", 0.2),
        # A product that autocast leaves in fp32 does not get bf16's rate.
        ({PRODUCT: 1}, "bf16-autocast", 2),
        ({Operation(Work.STREAM, bytes_moved=10**11): 5}, "fp32", 5),
    ],
)
def test_work_takes_its_size_over_the_devices_rate(kernels, operations, recipe, expected):
    assert is_around(seconds(device(kernels), operations, recipe), expected)


def test_a_cpus_range_is_no_wider_than_a_factor_of_1_6():
    assert is_around(seconds(device(Kernels.CPU), {PRODUCT: 1}), 2, widest=1.6)


def test_a_timed_product_stands_only_for_those_near_it():
    near, far = [1, 9000, 10_000, 10_000, 9.0], [1, 100, 100, 100, 9.0]
    assert is_around(seconds(device(Kernels.GPU, [far, near]), {PRODUCT: 1}), 10)
    assert is_around(seconds(device(Kernels.GPU, [far]), {PRODUCT: 1}), 2)


def test_a_gpu_waits_for_the_host_to_issue_many_small_operations():
    low, high = seconds(device(Kernels.GPU), {Operation(Work.NOTHING): 10**6})
    assert 1 < low < high < 30


def test_a_cpu_pays_its_own_price_for_draws_and_for_large_new_tensors():
    cpu = device(Kernels.CPU, filling=Filling(new_byte_s=1e-7, draw_s=1e-6))
    assert is_around(seconds(cpu, {Operation(Work.RANDOM, elements=10**6): 1}), 1)
    assert is_around(seconds(cpu, {Operation(Work.STREAM, new_bytes=10**8): 1}), 2 * 10)
    assert seconds(cpu, {Operation(Work.STREAM, new_bytes=10**6): 1}).high < 1e-3


def test_the_update_takes_its_measured_time_or_else_that_of_its_bytes():
    measured = device(Kernels.CPU, updates_per_s={("torch-fused", "fp32"): 1e8})
    assert is_around(seconds(measured, {}, parameters=10**9), 10)
    # It reads a weight, its gradient and two moments, and writes three of them.
    assert is_around(seconds(device(Kernels.CPU), {}, parameters=10**10), 7 * 4 / 10)
