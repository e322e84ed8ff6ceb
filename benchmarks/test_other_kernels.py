"""Lion, the updates of 16-bit weights, row-wise Adagrad and offload, in wall time."""

import pytest

from hwbench.timing.clocks import synchronised_timer
from hwoptim.rules import ELEMENTWISE
from hwsuites.embedding.benchmark import OURS
from hwsuites.floats import DTYPES
from hwsuites.optimizer.implementations import IMPLEMENTATIONS
from hwsuites.optimizer.offload import scheduled_step

WEIGHT_UPDATES = [name for name, impl in IMPLEMENTATIONS.items() if impl.weight_update != "nearest"]


def in_group(name):
    return pytest.mark.benchmark(timer=synchronised_timer, disable_gc=True, group=name)


@in_group("lion step")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", ["resnet50", "many-small"])
def test_lion_step(time_kernel, shapes, dtype):
    time_kernel("optimizer", optimizer="lion", shapes=shapes, dtype=dtype, impl="hwoptim")


@in_group("weight updates")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("impl", WEIGHT_UPDATES)
@pytest.mark.parametrize("optimizer", ELEMENTWISE)
def test_weight_update(time_kernel, optimizer, impl, dtype):
    time_kernel("optimizer", optimizer=optimizer, shapes="resnet50", dtype=dtype, impl=impl)


@in_group("row-wise adagrad")
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("impl", OURS)
def test_rowwise_adagrad(time_kernel, impl, dtype):
    time_kernel("rowwise_adagrad", rows=250_000, width=128, dtype=dtype, impl=impl)


@in_group("offload")
@pytest.mark.parametrize("optimizer", ELEMENTWISE)
def test_offloaded_step(time_kernel, optimizer):
    """Without a GPU this times the tiles and the host's kernel, with copies within the host."""
    axes = {"optimizer": optimizer, "shapes": "resnet50", "dtype": "bf16", "impl": "pipelined"}
    time_kernel("offload", set_up=scheduled_step, **axes)
