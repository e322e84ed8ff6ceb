"""One Gloo rank: `python -m tests.stacks.shard_ranks RANK RANKS FOLDER CHECK...`.

The oracle of each check is a run that is not sharded, on the same gradients.
"""

import copy
import os
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import hwoptim
from hwoptim import codes, shards
from hwoptim.base import backends_used
from tests.optim.helpers import assert_same, is_freed
from tests.test_docs import example_under

RANK, RANKS = int(sys.argv[1]), int(sys.argv[2])
SAVE, RESUME = (example_under("hwoptim.md", heading) for heading in ("Save", "Resume"))
LEAN = {"state_dtype": "int8", "weight_update": "master24"}


def muon(params, **options):
    params = list(params)
    matrices, rest = ([p for p in params if (p.ndim > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices}, {"params": rest, "use_muon": False}]
    return hwoptim.Muon(groups, ns_dtype=torch.float32, **options)


def network(dtype=torch.float32, *, sharded):
    """Its shards are uneven, and every rank but the first has none of the last layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(90, 71), nn.Tanh(), nn.Linear(71, 1)).to(dtype)
    return fully_shard(model, mesh=MESH) if sharded else model


def whole(values):
    return tree_map_only(DTensor, DTensor.full_tensor, values)


def like(param, full):
    if not isinstance(param, DTensor):
        return full
    return distribute_tensor(full, param.device_mesh, param.placements, src_data_rank=None)


def take_steps(params, optimizer, seeds):
    """It returns the weights and the state, gathered."""
    params = list(params)
    for seed in seeds:
        draws = torch.Generator().manual_seed(seed)
        for index, param in enumerate(params):
            grad = like(param, torch.randn(param.shape, generator=draws).to(param.dtype))
            param.grad = None if (index, seed) == (1, 1) else grad
        optimizer.step()
        optimizer.zero_grad()
    return whole([[param.detach() for param in params], optimizer.state_dict()["state"]])


def both_ways(make, dtype=torch.float32, **options):
    outcomes = []
    for sharded in (True, False):
        params = list(network(dtype, sharded=sharded).parameters())
        optimizer = make(params, lr=0.05, **options)
        outcomes.append(take_steps(params, optimizer, range(3)))
        assert [name.split()[0] for name in backends_used(optimizer)] == ["numba"]
    return outcomes


def fused_kernels_give_the_unsharded_bits():
    assert_same(*both_ways(hwoptim.AdamW))
    assert_same(*both_ways(hwoptim.SGD, momentum=0.9))
    assert_same(*both_ways(muon))
    master = {"weight_update": "master", "state_dtype": torch.float32}
    assert_same(*both_ways(hwoptim.AdamW, torch.bfloat16, **master))


def assert_as_near_as_8_bits(found, wanted, start):
    """In the way that the large matrix has gone, and in its moments."""

    def parts(outcome):
        weights, states = outcome
        moments = [value for value in states[0].values() if value.dtype == torch.float32]
        return [weights[0].float() - start[0], *(each for each in moments if each.ndim == 2)]

    pairs = list(zip(parts(found), parts(wanted), strict=True))
    assert len(pairs) > 1
    assert all((own - other).norm() < 0.08 * other.norm() for own, other in pairs)


def state_is_coded_by_the_size_of_the_whole():
    for make in (hwoptim.AdamW, muon):
        params = list(network(torch.bfloat16, sharded=True).parameters())
        assert params[0].to_local().numel() < codes.SMALLEST_CODED < params[0].numel()
        # This one has a single row, and so an empty shard.
        params.append(nn.Parameter(like(params[0], torch.ones(1, 5000).bfloat16())))
        wide = [param.full_tensor().detach().float() for param in params]
        start, optimizer = [param.clone() for param in wide], make(params, lr=0.05, **LEAN)
        found = take_steps(params, optimizer, range(3))
        assert_as_near_as_8_bits(found, take_steps(wide, make(wide, lr=0.05), range(3)), start)
        assert [name.split()[0] for name in backends_used(optimizer)] == ["numba"]
        for param in (params[0], params[-1]):
            kept = [
                value for value in optimizer.state[param].values() if isinstance(value, DTensor)
            ]
            assert {value.itemsize for value in kept} == {1}


def clipping_is_by_the_global_norm():
    torch.testing.assert_close(*both_ways(hwoptim.SGD, momentum=0.9, max_grad_norm=1))
    torch.testing.assert_close(*both_ways(muon, max_grad_norm=1))


def replicas_of_hybrid_sharding_count_once():
    def run(model):
        optimizer = muon(model.parameters(), lr=0.05, max_grad_norm=1)
        return take_steps(model.parameters(), optimizer, range(3))

    for sizes in ((RANKS, 1), (1, RANKS)):
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicas", "shards"))
        hybrid = fully_shard(network(sharded=False), mesh=mesh)
        torch.testing.assert_close(run(hybrid), run(network(sharded=False)))


def any_placements_share_a_group():
    """As under tensor parallelism. A replica's gradient counts once, and a pending sum is taken."""

    def run(placements, ns_dtype):
        params = [
            nn.Parameter(distribute_tensor(full, MESH, [own]) if own else full)
            for own in placements
            for full in [torch.ones(5, 7)]
        ]
        optimizer = hwoptim.Muon(params, lr=0.1, max_grad_norm=1, ns_dtype=ns_dtype)
        take_steps(params, optimizer, [0])
        params[1].grad = torch.full_like(params[1], RANKS)
        if placements[1]:
            params[1].grad = DTensor.from_local(torch.ones(5, 7), MESH, [Partial()])
        optimizer.step()
        return take_steps(params, optimizer, [2])

    for dtype in (torch.float32, torch.bfloat16):
        mixed = run([Shard(1), Replicate(), None, Shard(0)], dtype)
        torch.testing.assert_close(mixed, run([None] * 4, dtype))


def shards_round_differently_and_replicas_alike():
    for placement, alike in ((Shard(0), False), (Replicate(), True)):
        param = nn.Parameter(
            distribute_tensor(torch.ones(512 * RANKS).bfloat16(), MESH, [placement])
        )
        param.grad = torch.ones_like(param)
        hwoptim.SGD([param], lr=2**-9, momentum=0.9, weight_update="stochastic").step()
        own = param.detach().to_local()
        every = DTensor.from_local(own[None], MESH, [Shard(0)]).full_tensor()
        assert torch.equal(every[0], every[1]) == alike
        assert float(own.float().mean()) == pytest.approx(1 - 2**-9, abs=2**-11)


def nothing_is_held_or_assumed_between_steps():
    outcomes = []
    for sharded in (True, False):
        params = list(network(sharded=sharded).parameters())
        optimizer = hwoptim.AdamW(params)
        params[0].grad, version = torch.ones_like(params[0]), params[0]._version
        optimizer.step()
        assert params[0]._version > version
        state = optimizer.state[params[0]]
        old = [
            weakref.ref(getattr(t, "_local_tensor", t)) for t in (params[0].grad, state["exp_avg"])
        ]
        params[0].grad, state["exp_avg"] = None, 2 * state["exp_avg"]
        assert [ref() for ref in old] == [None, None]
        outcomes.append(take_steps(params, optimizer, [0]))
    assert_same(*outcomes)


def a_settled_step_reads_the_shards_directly_and_notices_every_change():
    def run(sharded):
        params = list(network(sharded=sharded).parameters())
        optimizer = hwoptim.AdamW(params, max_grad_norm=1e9)
        take_steps(params, optimizer, [0])
        with mock.patch.object(shards._ShardedPart, "localised", side_effect=AssertionError):
            version = params[0]._version
            # In the first of these a gradient is missing.
            take_steps(params, optimizer, [1, 2])
            assert params[0]._version > version
        state = optimizer.state[params[0]]
        state["exp_avg"] = 2 * state["exp_avg"]
        take_steps(params, optimizer, [3])
        own = getattr(params[0], "_local_tensor", params[0])
        own.data = own.data.clone()
        take_steps(params, optimizer, [4])
        del optimizer.state[params[2]]
        take_steps(params, optimizer, [5])
        params[0].grad = like(params[0], torch.arange(71.0 * 90).view(71, 90))
        if sharded:
            grad = params[0].grad._local_tensor
            grad.data = grad.T.contiguous().T
        optimizer.step()
        return take_steps(params, optimizer, [6])

    assert_same(run(sharded=True), run(sharded=False))


def a_settled_step_notices_other_placements():
    """More parameters than the scan takes at a time. Every gradient has placements of its own."""

    def as_a_sum(param, full):
        param.grad = DTensor.from_local(full / RANKS, MESH, [Partial()])

    def as_a_sum_in_place(param, full):
        param.grad._local_tensor.div_(RANKS)
        param.grad._spec.placements = (Partial(),)

    def by_columns(param, full):
        param.grad = distribute_tensor(full, MESH, [Shard(1)], src_data_rank=None)

    def with_another_shard(param, full):
        param._local_tensor = param._local_tensor.clone()

    def resharded(param, full):
        param.grad = None
        other = param.detach().redistribute(placements=[Shard(0)]).clone()
        torch.utils.swap_tensors(param, nn.Parameter(other))
        param.grad = like(param, full)

    def run(placement, change):
        params = [
            nn.Parameter(distribute_tensor(start, MESH, [placement]) if change else start)
            for start in map(torch.clone, torch.ones(70, 4, 4))
        ]
        optimizer = hwoptim.SGD(params, lr=0.5, max_grad_norm=1)
        for step in range(4):
            full = torch.arange(16.0).view(4, 4) + step
            for param in params:
                param.grad = like(param, full.clone())
                if change:
                    own = copy.deepcopy(param.placements)
                    param.grad = DTensor.from_local(param.grad.to_local(), MESH, own)
            if step == 2 and change:
                change(params[-3], full)
            settled = mock.patch.object(
                shards._ShardedPart, "localised", side_effect=AssertionError
            )
            with settled if step == 1 else nullcontext():
                optimizer.step()
        return whole([param.detach() for param in params])

    wanted = run(None, None)
    for change in (as_a_sum, as_a_sum_in_place, with_another_shard, resharded):
        torch.testing.assert_close(run(Replicate(), change), wanted)
    torch.testing.assert_close(run(Shard(0), by_columns), wanted)


def train(model, optimizer):
    norms = []
    for seed in range(3):
        inputs = torch.randn(2, 90, generator=torch.Generator().manual_seed(RANKS * seed + RANK))
        model(inputs).square().mean().backward()
        is_released = all(map(is_freed, model.parameters()))
        assert is_released == optimizer.defaults.get("release_gradients", False)
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), float("inf"))))
        optimizer.step()
        optimizer.zero_grad()
    return take_steps(model.parameters(), optimizer, []), norms


def release_works_under_fsdp2_and_is_refused_under_ddp():
    for make in (hwoptim.AdamW, partial(muon, state_dtype="int8")):
        usual, releasing = network(sharded=True), network(sharded=True)
        assert_same(
            train(releasing, make(releasing.parameters(), release_gradients=True)),
            train(usual, make(usual.parameters())),
        )
    model = nn.parallel.DistributedDataParallel(network(sharded=False))
    with pytest.raises(RuntimeError, match="would drift apart"):
        train(model, hwoptim.AdamW(model.parameters(), release_gradients=True))
    assert_same(model.module.state_dict(), network(sharded=False).state_dict())


RESUMED = {
    "adamw": (hwoptim.AdamW, torch.float32, {}),
    "muon": (muon, torch.float32, {}),
    "kahan": (hwoptim.Lion, torch.bfloat16, {"weight_update": "kahan"}),
    "lean": (hwoptim.AdamW, torch.bfloat16, LEAN),
    "lean muon": (muon, torch.bfloat16, LEAN),
}


def job(name, *, sharded):
    make, dtype, options = RESUMED[name]
    model = network(dtype, sharded=sharded)
    return {"model": model, "optimizer": make(model.parameters(), lr=0.01, **options)}


def go_on(names, seeds):
    return take_steps(names["model"].parameters(), names["optimizer"], seeds)


def in_folder(name, code, names):
    exec(code.replace('"checkpoint"', repr(name)), dict(names))


def a_checkpoint_resumes_bit_for_bit():
    for name in RESUMED:
        first, second = job(name, sharded=True), job(name, sharded=True)
        go_on(first, [0, 1])
        in_folder(name, SAVE, first)
        in_folder(name, RESUME, second)
        saved = {"before": copy.deepcopy(go_on(first, [])), "after": go_on(first, [2, 3])}
        assert_same(go_on(second, [2, 3]), saved["after"])
        if RANK == 0:
            torch.save(saved, f"{name}.pt")


def unsharded_8_bit_state_moves_onto_shards_and_off_them():
    partially = RESUME.replace("LoadPlanner()", "dcp.DefaultLoadPlanner(allow_partial_load=True)")
    for name in ("lean", "lean muon"):
        for sharded in (False, True):
            first, second = job(name, sharded=sharded), job(name, sharded=not sharded)
            start, _ = copy.deepcopy(go_on(first, [0, 1]))
            in_folder(folder := f"{name} from {sharded}", SAVE, first)
            with pytest.raises(ValueError, match="another form"):
                in_folder(folder, partially, job(name, sharded=not sharded))
            in_folder(folder, RESUME, second)
            found, wanted = (go_on(own, [2, 3])[0][0].float() - start[0] for own in (second, first))
            assert (found - wanted).norm() < 0.08 * wanted.norm()


def ranks_that_hold_different_parts_are_not_clipped_alone():
    def two_steps(size, wait=dist.barrier):
        weight = torch.ones(2)
        weight.grad = torch.full((2,), size)
        optimizer = hwoptim.AdamW([weight], max_grad_norm=1)
        optimizer.step()
        wait()
        optimizer.step()

    # A job of one rank's own, between jobs of all, is no such case.
    if RANK == 0:
        two_steps(7.0, wait=list)
    dist.barrier()
    two_steps(5.0)
    dist.barrier()
    with pytest.raises(RuntimeError, match="each has only its own gradients"):
        two_steps(1.0 + RANK)


def a_sharded_table_is_rounded_as_a_whole_one_is():
    outcomes = []
    for sharded in (True, False):
        params = list(network(torch.bfloat16, sharded=sharded).parameters())
        # Both in plain torch, so that the accumulators have the same bits.
        with mock.patch("hwoptim.rowwise.function.kernels_for", return_value=None):
            outcomes.append(take_steps(params, hwoptim.RowwiseAdagrad(params, lr=1e-4), range(3)))
    assert_same(*outcomes)


def that_checkpoint_resumes_on_other_ranks():
    for name in RESUMED:
        resumed, unsharded = job(name, sharded=True), job(name, sharded=False)
        in_folder(name, RESUME, resumed)
        if RESUMED[name][2] is not LEAN:
            assert_same(go_on(resumed, [2, 3]), go_on(unsharded, range(4)))
            continue
        # Other shards have other blocks and draws, so only what was saved is the same.
        saved = torch.load(f"{name}.pt")
        assert_same(go_on(resumed, []), saved["before"])
        assert_as_near_as_8_bits(go_on(resumed, [2, 3]), saved["after"], start=saved["before"][0])


os.chdir(sys.argv[3])
store = dist.FileStore(f"store-of-{RANKS}", RANKS)
dist.init_process_group("gloo", store=store, rank=RANK, world_size=RANKS)
MESH = init_device_mesh("cpu", (RANKS,))
for check in sys.argv[4:]:
    globals()[check]()
    print(check, flush=True)
dist.barrier()
# Gloo's threads may free a tensor while Python shuts down, which aborts (pytorch#190489).
os._exit(0)
