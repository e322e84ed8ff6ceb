"""The offloaded step, with copies that happen as late as their link allows, and on a GPU."""

import pytest
import torch

from hwoptim import AdamW, Lion, offload
from hwoptim.base import backends_used
from tests.optim.helpers import (
    assert_same,
    new_gradients,
    parameter,
    take_steps,
    through_a_file,
    twins,
)

SIZES = (5, 0, 700, 123, 1, 256)


class LateLink:
    def __init__(self, log):
        self.queue, self.log = [], log

    def begin(self):
        pass

    def copy(self, targets, sources):
        self.queue += zip(targets, sources, strict=True)

    def wait(self):
        self.log.append(len(self.queue))
        while self.queue:
            target, source = self.queue.pop(0)
            target.copy_(source)

    end = wait


@pytest.fixture(params=["blocking", "late", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    monkeypatch.setattr(offload, "TILE", 128)
    if request.param == "late":
        monkeypatch.setattr(offload, "link_to", lambda _: LateLink([]))
    return "cuda" if request.param == "cuda" else "cpu"


def offloaded_and_resident(optimizer_class, dtype, where, **options):
    """The same three steps with offloading, and with master weights beside the model on the CPU."""
    theirs = [parameter(size, dtype=dtype) for size in SIZES]
    ours = [param.detach().to(where, copy=True) for param in theirs]
    optimizer = optimizer_class(ours, lr=0.01, offload=True, **options)
    wide = {"weight_update": "master", "state_dtype": torch.float32}
    reference = optimizer_class(theirs, lr=0.01, **wide, **options)
    for step in range(3):
        new_gradients(theirs)
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad.to(where, copy=True)
        if step == 1:
            ours[3].grad = theirs[3].grad = None
        optimizer.step()
        reference.step()
    return optimizer, reference


def weights(optimizer):
    return torch.cat([param.detach().cpu() for param in optimizer.param_groups[0]["params"]])


@pytest.mark.parametrize(
    ("optimizer_class", "dtype"),
    [(AdamW, torch.float16), (Lion, torch.bfloat16), (Lion, torch.float32)],
)
def test_it_equals_the_step_with_master_weights(where, optimizer_class, dtype):
    optimizer, reference = offloaded_and_resident(optimizer_class, dtype, where)
    assert_same(weights(optimizer), weights(reference))
    found, wanted = optimizer.state_dict()["state"], reference.state_dict()["state"]
    assert_same({i: {key: found[i][key] for key in wanted[i]} for i in wanted}, wanted)
    assert all(name.endswith("offloaded") for name in backends_used(optimizer))


def test_it_clips_and_maximizes(where):
    both = offloaded_and_resident(Lion, torch.bfloat16, where, max_grad_norm=1, maximize=True)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in both))


@pytest.mark.parametrize("fault", ["one buffer", "no wait"])
def test_late_copies_catch_a_buffer_that_is_reused_too_early(monkeypatch, fault):
    monkeypatch.setattr(offload, "TILE", 128)
    monkeypatch.setattr(offload, "link_to", lambda _: LateLink([]))
    if fault == "one buffer":
        allocate = offload._two_buffers
        monkeypatch.setattr(offload, "_two_buffers", lambda *a: allocate(*a)[:1] * 2)
    else:
        monkeypatch.setattr(LateLink, "wait", lambda _: None)
    optimizer, reference = offloaded_and_resident(Lion, torch.bfloat16, "cpu")
    assert not torch.equal(weights(optimizer), weights(reference))


def test_a_tiles_copies_have_the_next_tiles_step_to_hide_behind(monkeypatch):
    monkeypatch.setattr(offload, "TILE", 128)
    pending = []
    monkeypatch.setattr(offload, "link_to", lambda _: LateLink(pending))
    Lion([parameter(5 * 128, dtype=torch.bfloat16)], offload=True).step()
    # A wait finds an upload and two downloads that were queued two tiles ago.
    assert pending == [2, 2, 3, 3, 3, 1, 1]


def test_grad_scaler_unscales_and_skips(where):
    param = torch.ones(200, dtype=torch.float16, device=where, requires_grad=True)
    optimizer = Lion([param], lr=0.25, betas=(0, 0), offload=True)
    scaler = torch.amp.GradScaler(where, init_scale=1024)
    for factor in (1e-3, 1e3):
        optimizer.zero_grad()
        scaler.scale(param.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    state = optimizer.state[param]
    assert (param.unique().item(), state["step"].item()) == (0.75, 1)
    assert state["exp_avg"].unique().item() == pytest.approx(1e-3, rel=1e-3)


def test_state_stays_on_the_host_through_save_and_load(where):
    unbroken = [parameter(300, dtype=torch.bfloat16, device=where)]
    first = Lion(unbroken, offload=True)
    take_steps(2, first)
    resumed = twins(unbroken)
    second = Lion(resumed)
    second.load_state_dict(through_a_file(first))
    kept = {(tensor.device.type, tensor.dtype) for tensor in second.state[resumed[0]].values()}
    assert kept == {("cpu", torch.float32)}
    take_steps(2, first, second)
    assert_same(resumed, unbroken)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])


def test_layouts_may_differ_and_autograd_sees_the_write(where):
    param = torch.randn(20, 30, dtype=torch.bfloat16, device=where).T.requires_grad_()
    wanted, grad = param.detach().float(), torch.randn(30, 20, dtype=torch.bfloat16, device=where)
    param.grad, loss = grad, param.square().sum()
    optimizer = Lion([param], lr=0.5, offload=True)
    optimizer.state[param]["master_param"] = wanted.contiguous().cpu().clone()
    optimizer.step()
    assert_same(param.detach(), (wanted - 0.5 * grad.sign()).bfloat16())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_whole_and_cut_tensors_of_any_layout_take_one_step_each(where):
    """The first three fill a tile exactly, and the last spans three."""
    shapes = (7, 9), (), (4, 2, 2, 4), (0, 3), (20, 15)
    theirs = [
        torch.randn(shape).bfloat16().permute(tuple(range(len(shape)))[::-1]) for shape in shapes
    ]
    ours = [param.to(where, copy=True) for param in theirs]
    optimizer = AdamW(ours, lr=0.1, offload=True)
    reference = AdamW(theirs, lr=0.1, weight_update="master", state_dtype=torch.float32)
    for layout in (torch.preserve_format, torch.contiguous_format, torch.preserve_format):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other, memory_format=layout)
            own.grad = other.grad.to(where, copy=True)
        optimizer.step()
        reference.step()
    assert_same([param.cpu() for param in ours], theirs)
    assert [optimizer.state[param]["step"].item() for param in ours] == [3] * len(ours)


def test_what_cannot_be_offloaded_is_refused_before_anything_moves():
    whole, gappy = parameter(8), torch.ones(4, 6)[:, :3]
    gappy.grad, before = torch.ones_like(gappy), whole.detach().clone()
    with pytest.raises(RuntimeError, match="offload=False"):
        Lion([{"params": [whole]}, {"params": [gappy]}], offload=True).step()
    assert_same(whole.detach(), before)
