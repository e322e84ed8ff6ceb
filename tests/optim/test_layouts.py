"""Every tensor that torch accepts, and tensors that change between steps."""

import ctypes
import gc
import random
import weakref
from collections import UserDict

import psutil
import pytest
import torch

from hwoptim import AdamW, Lion
from hwoptim.base import backends_used
from tests.optim.helpers import (
    DTYPES,
    NEAREST,
    SENSITIVE,
    assert_same,
    copy_gradients,
    new_gradients,
    parameter,
    twins,
)

VIEWS = {
    "column slice": lambda base: base.view(4, 6, 5, 10)[:, 1:4],
    "every other": lambda base: base[::2],
    "transposed": lambda base: base.view(30, 40).t(),
    "channels last": lambda base: base.view(4, 6, 5, 10).permute(0, 3, 1, 2),
    "misaligned": lambda base: base[1:1100],
    "scalar": lambda base: base[5],
    "empty": lambda base: base[5:5],
    "size-1 dimensions": lambda base: base.view(30, 40)[2:3, :, None],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_equals_its_contiguous_copy_and_nothing_else_is_written(device, view, dtype):
    base = torch.randn(1200, dtype=dtype, device=device)
    wanted, param = base.clone(), view(base)
    param.grad = torch.randn(param.shape, dtype=dtype, device=device)
    (copy,) = twins([param])
    optimizers = [AdamW([p], **SENSITIVE, **NEAREST, state_dtype=dtype) for p in (param, copy)]
    for optimizer in optimizers * 2:
        optimizer.step()
    view(wanted).copy_(copy.detach())
    assert_same(base, wanted)
    assert_same(param.grad, copy.grad)
    assert optimizers[0].state[param]["step"] == 2


def test_gradients_may_change_layout_at_every_step(device):
    ours = [parameter(6, 6, device=device)]
    theirs = twins(ours)
    optimizers = AdamW(ours, **SENSITIVE), torch.optim.AdamW(theirs, **SENSITIVE)
    layouts = [torch.clone, torch.t, torch.clone, torch._neg_view, lambda g: g[0].expand(6, 6)]
    for layout in layouts:
        ours[0].grad = layout(torch.randn(6, 6, device=device))
        copy_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_equals_each_tensor_alone(device, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, rng.randrange(200), rng.randrange(20_000)]) for _ in range(12)]
    together = [parameter(size, dtype=rng.choice(DTYPES), device=device) for size in sizes]
    alone = twins(together)
    optimizers = [AdamW(own, **SENSITIVE, **NEAREST) for own in (together, *([p] for p in alone))]
    for _ in range(3):
        new_gradients(together)
        rng.choice(together).grad = None
        copy_gradients(together, alone)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(together, alone)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_parameters(device, dtype):
    ours = [parameter(5, 9, dtype=dtype, device=device)]
    theirs = twins(ours)
    optimizers = AdamW(ours, amsgrad=True), torch.optim.AdamW(theirs, amsgrad=True)
    for lazily in (torch.clone, torch.conj, torch.clone):
        ours[0].grad = lazily(torch.randn_like(ours[0]))
        copy_gradients(ours, theirs)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_share_memory_are_updated_in_turn(device):
    bases = [torch.randn(3000, device=device)]
    bases.append(bases[0].clone())
    grads = torch.randn(2, 2000, device=device)
    for base, kind, flags in zip(bases, (AdamW, torch.optim.AdamW), ({}, {"foreach": False})):  # noqa: B905
        low, high = base[:2000], base[1000:]
        low.grad, high.grad = grads
        kind([low, high, low], **SENSITIVE, **flags).step()
    torch.testing.assert_close(*bases)


def test_fp32_gradients_of_bf16_weights(device):
    param = parameter(70, dtype=torch.bfloat16, device=device)
    wide = param.detach().float()
    param.grad, param.grad_dtype = None, torch.float32
    param.grad = wide.grad = torch.randn_like(wide)
    AdamW([param], **SENSITIVE, **NEAREST).step()
    AdamW([wide], **SENSITIVE).step()
    assert_same(param.detach(), wide.bfloat16())


def _swap_data(param, state):
    param.data = param.data.clone()


def _transpose_in_place(param, state):
    param.data = param.data.t()


def _replace_moment(param, state):
    state["exp_avg"] = state["exp_avg"] * 2


def _swap_moment_data(param, state):
    state["exp_avg_sq"].data = state["exp_avg_sq"].data * 2


def _transpose_moment(param, state):
    state["exp_avg"] = state["exp_avg"].t()


def _reallocate_storage(param, state):
    kept = state["exp_avg"].clone()
    state["exp_avg"].untyped_storage().resize_(1 << 20)
    state["exp_avg"].copy_(kept)


def _rewind(param, state):
    state["step"] = torch.tensor(7.0)


def _forget(param, state):
    state.clear()


def _widen(param, state):
    param.data = param.data.double()
    state.update(exp_avg=state["exp_avg"].double(), exp_avg_sq=state["exp_avg_sq"].double())


@pytest.mark.parametrize(
    "change",
    [
        *(_swap_data, _transpose_in_place, _replace_moment, _swap_moment_data, _transpose_moment),
        *(_reallocate_storage, _rewind, _forget, _widen),
    ],
)
def test_tensors_changed_between_steps_are_the_ones_updated(device, change):
    ours = [parameter(3, device=device), parameter(8, 8, device=device)]
    theirs = twins(ours)
    optimizers = AdamW(ours, **SENSITIVE), torch.optim.AdamW(theirs, **SENSITIVE, foreach=False)
    for params, optimizer in zip((ours, theirs), optimizers, strict=True):
        optimizer.step()
        optimizer.step()
        change(params[1], optimizer.state[params[1]])
        params[1].grad = torch.arange(64, dtype=params[1].dtype, device=device).view(8, 8)
        optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_state_of_the_wrong_shape_is_refused_before_anything_moves(device):
    params = [parameter(4, device=device), parameter(4000, device=device)]
    optimizer = AdamW(params)
    optimizer.step()
    before = twins(params)
    state = optimizer.state[params[1]]
    state["exp_avg"] = state["exp_avg"][:10]
    with pytest.raises(RuntimeError, match=r"exp_avg is \[10\].*parameter is \[4000\]"):
        optimizer.step()
    assert_same(params, before)


@pytest.mark.parametrize(
    ("name", "size"), [("param", 0), ("grad", 0), ("grad", 8), ("exp_avg", 0), ("step", 0)]
)
def test_freed_storage_is_refused(device, name, size):
    param = parameter(4000, device=device)
    optimizer = AdamW([param])
    optimizer.step()
    tensors = {"param": param, "grad": param.grad, **optimizer.state[param]}
    tensors[name].untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        optimizer.step()


def test_autograds_lazy_zero_gradient(device):
    ours = [parameter(40, device=device)]
    theirs = twins(ours)
    for (param,), kind in ((ours, AdamW), (theirs, torch.optim.AdamW)):
        optimizer = kind([param], **SENSITIVE, foreach=False)
        for loss in (torch.square, torch.sgn, torch.square):
            optimizer.zero_grad()
            loss(param).sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_an_idle_parameter_replaced_by_a_subclass_is_updated(device):
    class Tagged(torch.nn.Parameter):
        pass

    optimizer = AdamW([torch.ones(4, device=device)], lr=0.25, weight_decay=0)
    optimizer.step()
    param = optimizer.param_groups[0]["params"][0] = Tagged(torch.ones(4, device=device))
    param.grad = torch.ones(4, device=device)
    optimizer.step()
    assert param.tolist() == pytest.approx([0.75] * 4)


def test_state_in_other_mappings_and_with_a_shared_count(device):
    ours = [parameter(9, device=device) for _ in range(3)]
    theirs = twins(ours)
    for params, kind in ((ours, AdamW), (theirs, torch.optim.AdamW)):
        optimizer = kind(params, **SENSITIVE, foreach=False)
        optimizer.step()
        optimizer.state[params[1]]["step"] = optimizer.state[params[0]]["step"]
        optimizer.state[params[2]] = UserDict(optimizer.state[params[2]])
        optimizer.step()
        optimizer.state = UserDict(optimizer.state)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["parameter", "exp_avg", "exp_avg_sq", "master_param"])
def test_storage_that_comes_back_too_small_at_its_old_address_is_refused(device, name):
    param = parameter(4099, dtype=torch.bfloat16, device=device)
    optimizer = AdamW([param], weight_update="master")
    optimizer.step()
    storage = optimizer.state[param].get(name, param).untyped_storage()
    # An allocator does this only by chance, so the size is rewritten in torch's own record.
    fields, size = (ctypes.c_int64 * 10).from_address(storage._cdata), storage.nbytes()
    size_field = list(fields).index(size)
    fields[size_field] = 64
    try:
        with pytest.raises(RuntimeError, match="storage has been freed"):
            optimizer.step()
    finally:
        fields[size_field] = size


def test_offloaded_state_and_old_gradients_are_freed(device):
    param = parameter(40, device=device)
    optimizer = AdamW([param])
    optimizer.step()
    held = [
        weakref.ref(t.untyped_storage()) for t in (param.grad, *optimizer.state[param].values())
    ]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [reference() for reference in held] == [None] * 4


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_fused_as_its_neighbours_are(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    theirs = [parameter(6, 4), parameter(9)]
    sharded = distribute_tensor(theirs[0].detach().clone(), mesh, [Shard(0)]).requires_grad_()
    sharded.grad = distribute_tensor(theirs[0].grad.clone(), mesh, [Shard(0)])
    ours = [sharded, *twins(theirs[1:])]
    optimizers = AdamW(ours, **SENSITIVE), torch.optim.AdamW(theirs, **SENSITIVE)
    for optimizer in optimizers * 2:
        optimizer.step()
    torch.testing.assert_close([sharded.full_tensor(), ours[1]], theirs)
    assert [name.split()[0] for name in backends_used(optimizers[0])] == ["numba"]


@pytest.mark.parametrize("how", ["stochastic", "kahan", "master"])
def test_a_dtensor_has_every_weight_update_and_counts_towards_the_norm(mesh, how):
    from torch.distributed.tensor import Shard, distribute_tensor

    theirs = [parameter(6, 40, dtype=torch.bfloat16), parameter(9)]
    sharded = distribute_tensor(theirs[0].detach().clone(), mesh, [Shard(0)]).requires_grad_()
    sharded.grad = distribute_tensor(theirs[0].grad.clone(), mesh, [Shard(0)])
    ours = [sharded, *twins(theirs[1:])]
    options = {"lr": 1e-3, "weight_update": how, "max_grad_norm": 1}
    optimizers = Lion(ours, **options), Lion(theirs, **options)
    for optimizer in optimizers * 3:
        optimizer.step()
    assert_same([sharded.full_tensor(), ours[1]], theirs)
    torch.testing.assert_close(optimizers[0].state[ours[1]], optimizers[1].state[theirs[1]])


def test_a_device_without_kernels_goes_to_plain_torch():
    optimizer = AdamW([parameter(5, device="meta"), parameter(5, device="meta")])
    optimizer.step()
    assert backends_used(optimizer) == ["plain torch"]


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_more_than_2_to_the_31_elements(where):
    free = psutil.virtual_memory().available if where == "cpu" else torch.cuda.mem_get_info()[0]
    if free < 16e9:
        pytest.skip("needs 16 GB of free memory")
    param = torch.ones(2**31 + 8, dtype=torch.bfloat16, device=where)
    # Being its own gradient saves 4 GB.
    param.grad = param.detach()
    AdamW([param], lr=0.25, weight_decay=0).step()
    assert [extreme.item() for extreme in param.aminmax()] == [0.75, 0.75]
