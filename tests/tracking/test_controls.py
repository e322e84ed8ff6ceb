"""A control touches what its kernel touches, and changes nothing."""

import pytest
import torch

import hwsuites
from hwbench import Case
from hwbench.planning.cases import make_plan
from hwbench.planning.discovery import load_benchmarks
from hwbench.planning.protocol import REGISTRY
from hwbench.planning.suite_file import read_suite
from hwoptim.rules import ELEMENTWISE
from hwsuites import control_loops, controls
from hwsuites.embedding.benchmark import OURS
from hwsuites.optimizer.implementations import IMPLEMENTATIONS

load_benchmarks(hwsuites.MODULES)
SIZES = [7, 64, 2 * control_loops.CHUNK + 100]


@pytest.mark.parametrize("openmp", [True, False])
def test_the_stream_control_rewrites_each_whole_tile_once(monkeypatch, openmp):
    if not openmp:
        monkeypatch.setattr(control_loops, "_openmp", lambda: None)
    read = [torch.full((size,), -1, dtype=torch.int16) for size in SIZES]
    written = [[torch.zeros(size, dtype=t) for size in SIZES] for t in (torch.int16, torch.int32)]
    controls.stream_control(read, written, mask=-1).run()
    for stream in written:
        for tensor in stream:
            assert torch.equal(tensor == -1, torch.arange(len(tensor)) < len(tensor) // 32 * 32)


def test_the_row_control_rewrites_the_rows_that_are_named():
    weight, grad, state = torch.zeros(30_000, 24), torch.randn(20_000, 24), torch.zeros(30_000)
    indices = torch.randperm(30_000)[:20_000].int()
    controls.row_control(weight, state, indices, grad, mask=-1).run()
    assert torch.equal(weight, torch.zeros_like(weight).index_put_((indices,), grad))
    assert torch.equal(state, torch.zeros_like(state).index_put_((indices,), grad[:, 0]))


def test_the_controls_for_a_gpu_change_neither_values_nor_versions(any_device):
    weight, grad, moment = (torch.randn(9, 8, device=any_device) for _ in range(3))
    before = weight.clone(), moment.clone()
    controls.torch_stream_control([grad], [[weight.requires_grad_()], [moment]]).run()
    assert weight._version == 0
    controls.torch_row_control(weight.data, torch.arange(9, device=any_device), grad).run()
    assert all(map(torch.equal, (weight, moment), before))


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("optimizer", {"optimizer": "lion", "shapes": "flat-4k", "state_dtype": "fp32"}),
        ("rowwise_adagrad", {"rows": 4096, "width": 48}),
    ],
)
def test_a_benchmarks_control_leaves_the_shared_buffers_as_they_are(any_device, name, axes):
    shared = {}
    case = Case({**REGISTRY[name].defaults, **axes, "dtype": "bf16"}, any_device, _shared=shared)
    control = REGISTRY[name].control(case)
    (own,) = shared.values()
    tensors = [*own.params, *own.slots[0]] if name == "optimizer" else [own.weight, own.state]
    before = [tensor.clone() for tensor in tensors]
    control.run()
    assert all(map(torch.equal, tensors, before))


def test_the_nightly_preset_has_every_kernel():
    plan = make_plan(read_suite(hwsuites.PRESETS / "nightly.toml"))
    covered = {(case.benchmark, value) for case in plan.cases for value in case.axes.values()}
    ours = [name for name, impl in IMPLEMENTATIONS.items() if not impl.peer]
    # On most CPUs, Muon's products in 16 bits would take as long as all the rest.
    wanted = {*ours, *ELEMENTWISE, "muon"} - {"hwoptim-ns-bf16", "hwoptim-ns-fp16"}
    assert covered >= {("optimizer", value) for value in wanted}
    assert covered >= {("offload", "pipelined"), *(("rowwise_adagrad", impl) for impl in OURS)}
    assert plan.settings.passes > 1
