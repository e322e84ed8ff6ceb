"""One of two Gloo ranks: `python -m tests.stacks.two_ranks RANK FOLDER`. It names what passes."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import hwoptim
from tests.stacks import job
from tests.test_docs import example_under

RANK = int(sys.argv[1])
SAVE, RESUME = (example_under("hwoptim.md", heading) for heading in ("Save", "Resume"))


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def whole(values):
    return tree_map_only(DTensor, DTensor.full_tensor, values)


def own_half(batch):
    return {name: tensor[RANK : RANK + 1] for name, tensor in batch.items()}


def train_sharded(optimizer_class, *, clips_itself=False, resume=False):
    model, scaler = sharded(job.network()), job.scaler()
    own = {"max_grad_norm": job.CLIP} if clips_itself else {}
    optimizer = optimizer_class(model.parameters(), **job.SETTINGS, **own)
    names, schedule = {"model": model, "optimizer": optimizer}, job.schedule(optimizer)
    if resume:
        exec(RESUME, names)
    for step, batch in list(enumerate(job.batches(overflow=True)))[job.SAVED_AFTER * resume :]:
        scaler.scale(job.loss_of(model, **own_half(batch))).backward()
        if not clips_itself:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.CLIP)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        if step + 1 == job.SAVED_AFTER:
            exec(SAVE, names)
    return whole(job.outcome(model, optimizer))


def fsdp2_clips_skips_schedules_and_resumes():
    theirs = train_sharded(torch.optim.AdamW)
    for clips_itself in (False, True):
        train = partial(train_sharded, hwoptim.AdamW, clips_itself=clips_itself)
        ours = train()
        job.assert_alike(ours, theirs, steps=job.STEPS - 1)
        torch.testing.assert_close(train(resume=True), ours, rtol=0, atol=0)


def a_load_under_fsdp2_is_not_undone():
    def layer(value):
        model = torch.nn.Linear(2, 3, bias=False).bfloat16()
        model.weight.data.fill_(value)
        return sharded(model)

    dcp.save(layer(3.0).state_dict(), checkpoint_id="weights")
    for how in ("master", "kahan"):
        model = layer(0.5)
        optimizer = hwoptim.Lion(model.parameters(), lr=1 / 16, weight_update=how)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
        optimizer.step()
        dcp.load(model.state_dict(), checkpoint_id="weights")
        optimizer.step()
        assert whole(model.weight).unique().tolist() == [2.9375]


def sharded_row_wise_adagrad_resumes():
    def train(model, optimizer):
        for batch in job.batches(overflow=False)[:2]:
            job.loss_of(model, **own_half(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(job.outcome(model, optimizer))

    first, second = (
        {"model": model, "optimizer": hwoptim.RowwiseAdagrad(model.parameters(), weight_decay=0.1)}
        for model in (sharded(job.network()), sharded(job.network()))
    )
    train(**first)
    exec(SAVE, dict(first))
    exec(RESUME, dict(second))
    torch.testing.assert_close(train(**second), train(**first), rtol=0, atol=0)


def zero_clips_by_the_global_norm():
    # With one parameter, the second rank has none.
    for count in (4, 1):
        ours, theirs = job.network(), job.network()
        params, twins = (list(model.parameters())[:count] for model in (ours, theirs))
        optimizers = (
            ZeroRedundancyOptimizer(params, hwoptim.AdamW, **job.SETTINGS, max_grad_norm=job.CLIP),
            torch.optim.AdamW(twins, **job.SETTINGS),
        )
        for batch in job.batches(overflow=False):
            for model in (ours, theirs):
                model.zero_grad()
                job.loss_of(model, **batch).backward()
            torch.nn.utils.clip_grad_norm_(twins, job.CLIP)
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(params, twins)


def the_first_fsdps_shards_are_not_clipped_alone():
    # It runs only on an accelerator. This is how it marks a parameter.
    param = torch.ones(2)
    param.grad, param._fsdp_flattened = torch.ones(2), True
    with pytest.raises(RuntimeError, match="only this rank's shards"):
        hwoptim.AdamW([param], max_grad_norm=1).step()
    assert param.tolist() == [1, 1]


os.chdir(sys.argv[2])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=RANK, world_size=2)
for check in (
    fsdp2_clips_skips_schedules_and_resumes,
    a_load_under_fsdp2_is_not_undone,
    sharded_row_wise_adagrad_resumes,
    zero_clips_by_the_global_norm,
    the_first_fsdps_shards_are_not_clipped_alone,
):
    check()
    print(check.__name__, flush=True)
dist.barrier()
# Gloo's threads may free a tensor while Python shuts down, which aborts (pytorch#190489).
os._exit(0)
