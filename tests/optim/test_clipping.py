"""Clipping and unscaling inside the step, against torch's own tools."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

from hwoptim import AdamW, Lion, clipping
from tests.optim.helpers import SENSITIVE, assert_same, assert_states_close, parameter, twins


@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_the_norm_is_over_every_group_dtype_and_layout(device, limit):
    ours = [parameter(size, device=device) for size in (31, 9, 0, 70_001)]
    ours += [parameter(5, 4, dtype=torch.float64, device=device), parameter(6, device=device)]
    ours[4].grad, ours[5].grad = 30 * ours[4].grad.T.contiguous().T, None
    theirs, before = twins(ours), twins(ours)

    def grouped(params):
        return [{"params": params[:3]}, {"params": params[3:], "maximize": True}]

    optimizer = AdamW(grouped(ours), max_grad_norm=limit, **SENSITIVE)
    reference = torch.optim.AdamW(grouped(theirs), **SENSITIVE)
    optimizer.step()
    clip_grad_norm_(theirs, limit)
    reference.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    assert_states_close(optimizer, reference, rtol=2e-5, atol=0)
    assert_same([p.grad for p in ours], [p.grad for p in before])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_norm_neither_overflows_nor_counts_another_tensors_tail(device, dtype):
    params = [torch.zeros(size, dtype=dtype, device=device) for size in (31, 1, 68)]
    for param in params:
        param.grad = torch.full_like(param, 4096)
    optimizer = Lion(params, betas=(0, 0), state_dtype=torch.float32, max_grad_norm=5)
    optimizer.step()
    means = torch.cat([state["exp_avg"] for state in optimizer.state.values()])
    torch.testing.assert_close(means, torch.full_like(means, 0.5))


def test_the_norm_does_not_depend_on_the_thread_count():
    start, threads, results = [parameter(300_001)], torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        optimizer = Lion(twins(start), max_grad_norm=1)
        optimizer.step()
        results.append(optimizer.state_dict()["state"])
    assert_same(results[0], results[1])


@pytest.mark.parametrize("options", [{"max_grad_norm": 1}, {"offload": True}])
def test_a_scale_that_has_grown_huge_changes_nothing(backend, device, options):
    if "offload" in options and backend in ("triton", "plain"):
        pytest.skip("the host steps with Numba")
    ours = [parameter(70, device=device)]
    theirs = twins(ours)
    ours[0].grad *= 2.0**100
    scaled, plain = AdamW(ours, eps=0.01, **options), AdamW(theirs, eps=0.01, **options)
    scaled.grad_scale = torch.tensor(2.0**100, device=device)
    scaled.step()
    plain.step()
    assert_same(ours, theirs)
    assert_states_close(scaled, plain, rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"max_grad_norm": 0}, {"weight_update": "Master"}])
def test_an_option_that_is_changed_to_nonsense_between_steps_is_refused(change):
    optimizer = Lion([parameter(3)])
    optimizer.step()
    optimizer.param_groups[0].update(change)
    with pytest.raises(ValueError, match="Invalid"):
        optimizer.step()


class NoFloat64OnTheDevice(TorchDispatchMode):
    """As on MPS, with `meta` for the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(t.is_meta for t in tensors) and any(t.dtype == torch.float64 for t in tensors):
            raise TypeError("this device has no float64")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("on_the_host", [[], [2.0], [torch.ones((), dtype=torch.float64)]])
def test_a_device_without_float64_is_given_none(on_the_host):
    with NoFloat64OnTheDevice():
        norm = clipping.total_norm([*on_the_host, torch.ones((), device="meta")], None)
        assert clipping.clip_factor(norm, 1.0).is_meta
