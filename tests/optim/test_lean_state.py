"""8-bit state and 24-bit weights: each stored value against float64, and what they are for."""

import copy

import pytest
import torch

import hwoptim
from hwoptim import backends, codes
from hwoptim import reference as exact
from hwoptim.base import backends_used
from hwoptim.reference import exact_step
from tests.optim.helpers import (
    assert_same,
    new_gradients,
    parameter,
    take_steps,
    through_a_file,
    twins,
)
from tests.optim.rules import CHANGED, PLAIN
from tests.optim.test_contract import NARROW, crossed, each

# It ends inside a block, and inside a vector.
SIZE = 4096 + 128 + 37
WITH_SLOTS = [subject for subject in PLAIN + CHANGED if subject.slots]
CPU_KERNELS = {"cpu": "hwoptim.cpu"}
LEAN = {"state_dtype": "int8", "weight_update": "master24"}
# The weights' dtype and their update. The first four are quick, each with one rule.
WEIGHTS = [
    (torch.bfloat16, "master24"),
    (torch.float32, "nearest"),
    (torch.float16, "master24"),
    (torch.float64, "nearest"),
]


def moment(state, slot="exp_avg"):
    return exact.moments(*(state[key] for key in codes.keys_of(slot)))


def whole_weight(param, state):
    if "low_byte" in state:
        return exact.weights(param.detach(), state["low_byte"])
    return param.detach().double().clone()


def assert_unbiased(found, wanted, gap):
    """Rounding to nearest would move the values on each side of a midpoint by a quarter gap."""
    errors = (found.abs() - wanted.abs()) / gap
    assert errors.mean().abs() < 0.04
    assert 0.2 < (errors.abs() > 0.5).double().mean() < 0.3


def assert_coded(state, slot, wanted):
    """Each block's scale fits its largest value, and each value is one of its two neighbours."""
    coded, scales = (state[key] for key in codes.keys_of(slot))
    padded = torch.nn.functional.pad(wanted.abs(), (0, -len(wanted) % 128)).view(-1, 128)
    tops = torch.full_like(scales, torch.iinfo(coded.dtype).max)
    torch.testing.assert_close(exact.moments_at(tops, scales), padded.amax(1), rtol=1e-5, atol=0)
    each_scale = scales.double().repeat_interleave(128)[: len(wanted)]
    inner, outer = exact.moment_neighbours(wanted, each_scale)
    found = moment(state, slot)
    assert ((found - wanted).abs() <= 1.01 * (outer - inner).abs()).all()
    assert_unbiased(found, wanted, (outer - inner).abs())


@pytest.mark.parametrize(("subject", "dtype", "how"), crossed(WITH_SLOTS, WEIGHTS))
def test_each_value_is_a_neighbour_of_float64s_and_resumes_bit_for_bit(
    backend, device, subject, dtype, how
):
    param = parameter(SIZE, dtype=dtype, device=device)
    optimizer = subject.ours([param], state_dtype="int8", weight_update=how)
    state, slots = optimizer.state[param], [torch.zeros_like(param) for _ in subject.slots]
    for number in (1, 2):
        # Blocks of very different sizes show a scale that is read from the wrong place.
        sizes = 10.0 ** -(torch.arange(SIZE, device=device) // 128 % 3)
        param.grad = (torch.randn(SIZE, device=device) * sizes).to(dtype)
        before = whole_weight(param, state)
        weight, *wanted = exact_step(
            subject.name, before, param.grad, slots, number, **subject.options
        )
        optimizer.step()
        found, slack = whole_weight(param, state), 1e-6 * before.abs().clamp(min=0.1)
        gap = exact.weight_spacing(weight.abs(), dtype) if how == "master24" else 0
        assert ((found - weight).abs() <= gap + slack).all()
        for slot, values in zip(subject.slots, wanted, strict=True):
            # A maximum that stays is already a code's value, and has nothing to round.
            if slot != "max_exp_avg_sq" or number == 1:
                assert_coded(state, slot, values)
        slots = [moment(state, slot) for slot in subject.slots]
    assert ("plain torch" in backends_used(optimizer)) == (backend == "plain")

    resumed = type(optimizer)(twins([param]))
    resumed.load_state_dict(through_a_file(optimizer))
    take_steps(1, optimizer, resumed)
    assert_same(resumed.param_groups[0]["params"], [param])
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_24_bit_weight_is_rounded_without_bias_at_every_size(device, dtype):
    # Powers of two, where the gap changes; and for fp16 its denormals.
    start = torch.cat([2.0 ** torch.randint(-22, 4, (2000,)), torch.randn(2096) * 1e-4])
    param = (start * torch.randn(4096).sign()).to(device, dtype)
    optimizer = hwoptim.SGD([param], lr=2.0**-10, weight_update="master24")
    for _ in range(2):
        before = whole_weight(param, optimizer.state[param])
        gaps = exact.weight_spacing(before.abs(), dtype)
        param.grad = (torch.randn_like(before) * 100 * gaps * 2**10).to(dtype)
        wanted = before - param.grad.double() * 2.0**-10
        optimizer.step()
        found = whole_weight(param, optimizer.state[param])
        gaps = exact.weight_spacing(wanted.abs(), dtype)
        assert ((found - wanted).abs() <= gaps).all()
        assert ((found.abs() - wanted.abs()) / gaps).mean().abs() < 0.04
        assert ((param - found).abs() <= (found.to(dtype) - found).abs()).all()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_updates_far_below_the_24th_bit_add_up(dtype):
    param = torch.ones(2000, dtype=dtype)
    param.grad = torch.ones_like(param)
    lr = torch.finfo(dtype).eps / 2**12
    optimizer = hwoptim.SGD([param], lr=lr, weight_update="master24")
    for _ in range(3000):
        optimizer.step()
    moved = 1 - whole_weight(param, optimizer.state[param])
    assert moved.mean() == pytest.approx(3000 * lr, rel=0.01)
    assert (param < 1).all()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_low_byte_does_not_undo_or_spoil_a_written_weight(device, dtype):
    written = [0.0, -0.0, 1.0, -(2.0**-14), 2.0**-20, torch.inf, -torch.inf, torch.nan]
    written = torch.tensor(written, dtype=dtype, device=device).repeat_interleave(256)
    param = torch.ones_like(written)
    param.grad = torch.zeros_like(param)
    optimizer = hwoptim.SGD([param], weight_update="master24")
    optimizer.step()
    optimizer.state[param]["low_byte"].copy_(torch.arange(-128, 128).repeat(8))
    param.copy_(written)
    optimizer.step()
    assert_same(param, written)


def test_the_second_moment_decays_at_the_usual_beta_beside_one_that_does_not():
    param = torch.zeros(8192)
    param.grad = torch.ones_like(param)
    optimizer = hwoptim.AdamW([param], state_dtype="int8")
    for _ in range(3000):
        optimizer.step()
    # One element of each block holds its scale up, so only the codes can decay.
    busy = torch.arange(8192) % 128 == 0
    param.grad = busy.float()
    for _ in range(1000):
        optimizer.step()
    state = optimizer.state[param]
    squares = moment(state, "exp_avg_sq")
    assert squares[~busy].mean() == pytest.approx((1 - 0.999**3000) * 0.999**1000, rel=0.02)
    assert squares[busy].mean() == pytest.approx(1 - 0.999**4000, rel=1e-3)
    assert not moment(state)[~busy].any()


@pytest.mark.parametrize("size", [1e-14, 1e15])
def test_tiny_and_huge_gradients_step_as_ordinary_ones(size):
    params = [torch.zeros(SIZE), torch.zeros(SIZE)]
    optimizers = [hwoptim.AdamW([param], eps=1e-30, state_dtype="int8") for param in params]
    for _ in range(10):
        params[0].grad = torch.randn(SIZE) + 1
        params[1].grad = params[0].grad * size
        for optimizer in optimizers:
            optimizer.step()
    assert (params[1] - params[0]).norm() < 0.01 * params[0].norm()


def test_an_element_far_below_its_neighbours_takes_no_larger_step_than_they_do():
    param = torch.zeros(SIZE)
    optimizer = hwoptim.AdamW([param], lr=1, eps=1e-20, weight_decay=0, state_dtype="int8")
    sizes = 10 ** (-8 * torch.rand(SIZE))
    for _ in range(200):
        param.zero_().grad = torch.randn(SIZE) * sizes
        optimizer.step()
        assert param.abs().max() < 2


@pytest.mark.parametrize("weight_update", ["master24", "stochastic"])
def test_a_nan_scale_from_a_gpu_reaches_the_weights(weight_update):
    """Its payload is all ones, which a carry would turn into a zero."""
    param = torch.ones(SIZE, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = hwoptim.AdamW([param], state_dtype="int8", weight_update=weight_update)
    optimizer.step()
    optimizer.state[param]["exp_avg_scales"].view(torch.int32)[[1, -1]] = 0x7FFFFFFF
    optimizer.step()
    block = torch.arange(SIZE) // codes.BLOCK
    assert torch.equal(param.isnan(), (block == 1) | (block == block[-1]))


@pytest.mark.parametrize("subject", PLAIN[:2], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_gradient_stays_visible_and_within_its_block(device, subject, bad):
    dtype, how = WEIGHTS[PLAIN.index(subject)]
    param = parameter(SIZE, dtype=dtype, device=device)
    optimizer = subject.ours([param], state_dtype="int8", weight_update=how)
    param.grad[130] = bad
    for _ in range(2):
        optimizer.step()
        param.grad[130] = 0
        state = optimizer.torch_state_dict()["state"][0]
        for slot in subject.slots:
            assert (~state[slot].isfinite()).nonzero().flatten().tolist() == [*range(128, 256)]
    assert param[130].isnan() == (subject.name != "lion")


def test_small_and_complex_tensors_and_a_group_that_opts_out_keep_wide_state():
    params = [parameter(size, dtype=torch.bfloat16) for size in (4096, 4095, 4096)]
    params += [parameter(4096), parameter(4096, dtype=torch.complex64)]
    groups = [{"params": params[:2] + params[3:]}, {"params": params[2:3], "state_dtype": None}]
    optimizer = hwoptim.AdamW(groups, **LEAN)
    optimizer.step()
    tensors = (filter(torch.is_tensor, optimizer.state[p].values()) for p in params)
    held = [sum(t.nbytes for t in own if t.dim()) for own in tensors]
    assert held == [3 * 4096 + 256, 9 * 4095, 9 * 4096, 2 * 4096 + 256, 16 * 4096]
    assert "plain torch" not in backends_used(optimizer)


def test_the_result_does_not_depend_on_threads_or_on_other_tensors():
    def stepped(sizes, threads):
        torch.manual_seed(0)
        params = [parameter(size, dtype=torch.bfloat16) for size in sizes]
        # What a large tail leaves on the stack must not reach the scale of the next.
        for other in params[1:]:
            other.grad *= 1000
        optimizer = hwoptim.AdamW(params, **LEAN)
        torch.set_num_threads(threads)
        for _ in range(2):
            optimizer.step()
        return params[0], optimizer.state[params[0]]

    usual = torch.get_num_threads()
    try:
        assert_same(stepped([200_003], 1), stepped([200_003, 4223, 70_001], 3))
    finally:
        torch.set_num_threads(usual)


@pytest.mark.parametrize("offset", [0, 1])
def test_every_back_end_draws_the_same_numbers_across_chunks(backend, device, offset, monkeypatch):
    # Triton takes 8192 elements at a time, and has another loop for an address that is not aligned.
    ours = torch.randn(8192 + SIZE + offset, device=device).bfloat16()[offset:]
    ours.grad = torch.randn_like(ours) * torch.linspace(0.01, 1, len(ours)).to(ours)
    theirs = ours.cpu().clone()
    theirs.grad = ours.grad.cpu()
    states = []
    for param in (ours, theirs):
        optimizer = hwoptim.AdamW([param], seed=3, **LEAN)
        for _ in range(2):
            optimizer.step()
        states.append(optimizer.state[param] | {"weight": param})
        monkeypatch.setattr(backends, "PACKAGES", {} if backend != "plain" else CPU_KERNELS)
    for key, wanted in states[1].items():
        # The last bits of the arithmetic differ, and now and then decide a rounding.
        found, wanted = (torch.as_tensor(x).cpu().float() for x in (states[0][key], wanted))
        agree = torch.isclose(found, wanted, rtol=1e-5, atol=0)
        assert agree.float().mean() > 0.98, key


def test_a_short_last_block_is_scaled_by_its_own_elements(device):
    params = [parameter(size, dtype=torch.bfloat16, device=device) for size in (4223, 4097)]
    params[0].grad *= 1000
    optimizer = hwoptim.AdamW(params, **LEAN)
    for _ in range(2):
        optimizer.step()
    last = moment(optimizer.state[params[1]])[-1]
    assert float(last) == pytest.approx(0.19 * float(params[1].grad[-1]), rel=1e-5)


@pytest.mark.parametrize("backend", ["numba", "plain"], indirect=True)
def test_moments_stay_with_their_elements_when_the_layout_changes(backend):
    param = torch.zeros(32, 16, 3, 3).to(memory_format=torch.channels_last)
    grad = torch.randn(param.shape) * 10 ** torch.randn(1, 16, 1, 1).clamp(-0.5, 0.5)
    optimizer = hwoptim.SGD([param], momentum=1, state_dtype="int8")
    for steps, memory_format in enumerate([torch.contiguous_format, torch.channels_last] * 2, 1):
        param.grad = grad
        optimizer.step()
        found = optimizer.torch_state_dict()["state"][0]["momentum_buffer"]
        assert (found - steps * grad).norm() < 0.05 * found.norm()
        param = param.detach().clone(memory_format=memory_format)
        checkpoint, optimizer = through_a_file(optimizer), hwoptim.SGD([param])
        optimizer.load_state_dict(checkpoint)


@each([subject for subject in WITH_SLOTS[:5] if subject.rule.in_torch])
def test_a_torch_checkpoint_loads_into_it_and_it_gives_one_back(subject):
    theirs = [parameter(SIZE), parameter(7)]
    reference = subject.torchs(theirs)
    take_steps(3, reference)
    ours = twins(theirs)
    optimizer = subject.ours(ours, state_dtype="int8")
    optimizer.load_state_dict(through_a_file(reference))
    for slot in subject.slots:
        assert slot not in optimizer.state[ours[0]]
        found, wanted = moment(optimizer.state[ours[0]], slot), reference.state[theirs[0]][slot]
        # Half the gap between codes, which is at most a sixteenth of the value plus the scale.
        assert ((found - wanted).abs() <= (wanted.abs() + wanted.abs().max() / 247) / 32).all()

    back = subject.torchs(twins(ours))
    back.load_state_dict(copy.deepcopy(optimizer.torch_state_dict()))
    assert "state_dtype" not in back.param_groups[0]
    take_steps(1, optimizer, back)
    torch.testing.assert_close(back.param_groups[0]["params"], ours)


def test_a_group_can_change_to_8_bits_and_back_between_steps():
    ours = [parameter(SIZE)]
    optimizer, reference = hwoptim.AdamW(ours), torch.optim.AdamW(twins(ours))
    for state_dtype in (None, "int8", None):
        optimizer.param_groups[0]["state_dtype"] = state_dtype
        take_steps(2, optimizer, reference)
        assert ("exp_avg" in optimizer.state[ours[0]]) == (state_dtype is None)
    found, wanted = (each.state_dict()["state"][0] for each in (optimizer, reference))
    assert found.keys() == wanted.keys()
    assert all((found[key] - wanted[key]).norm() <= 0.04 * wanted[key].norm() for key in wanted)


def test_a_scaled_step_unscales_clips_and_skips_an_overflow(device):
    ours = [parameter(SIZE, dtype=torch.float16, device=device)]
    theirs = twins(ours)
    optimizer, reference = (hwoptim.AdamW(p, max_grad_norm=3, **LEAN) for p in (ours, theirs))
    optimizer.grad_scale = torch.tensor(64.0, device=device)
    for overflows in (0.0, 1.0, 0.0):
        new_gradients(ours, theirs)
        ours[0].grad *= torch.inf if overflows else 64
        optimizer.found_inf = torch.tensor(overflows, device=device)
        optimizer.step()
        if not overflows:
            reference.step()
    assert_same([ours, optimizer.state[ours[0]]], [theirs, reference.state[theirs[0]]])


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("exp_avg_scales", lambda scales: scales[:-1], "need 34 exp_avg_scales"),
        ("exp_avg_scales", lambda scales: scales.half(), "do not cast"),
        ("exp_avg_sq_codes", lambda coded: coded.float(), "do not cast"),
        ("exp_avg_codes", lambda coded: coded[:-1], "checkpoint of this model"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_a_weight_moves(key, spoil, message):
    param = parameter(SIZE)
    optimizer = hwoptim.AdamW([param], state_dtype="int8")
    optimizer.step()
    optimizer.state[param][key] = spoil(optimizer.state[param][key])
    before = param.clone()
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same(param, before)


def test_offload_is_refused():
    with pytest.raises(ValueError, match="cannot keep 8-bit state"):
        hwoptim.AdamW([parameter(1)], state_dtype="int8", offload=True)


def _stepped_convolution(memory_format):
    torch.manual_seed(0)
    model = torch.nn.Conv2d(64, 16, 3, bias=False).to(memory_format=memory_format)
    optimizer = hwoptim.AdamW(model.parameters(), state_dtype="int8")
    noise = torch.randn(model.weight.shape) * torch.logspace(-2, 0, 64)[:, None, None]
    model.weight.grad = noise.contiguous(memory_format=memory_format)
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("order", [1, -1])
def test_a_load_that_goes_key_by_key_keeps_the_order_of_the_blocks(order):
    """As torch.distributed.checkpoint does, it fills only the keys that the new optimizer has."""
    formats = [torch.channels_last, torch.contiguous_format][::order]
    (_, saved), (_, resumed) = map(_stepped_convolution, formats)
    own, template = saved.state_dict()["state"][0], resumed.state_dict()
    assert type(own[codes.ORDER_KEY]) is int
    template["state"] = {0: {key: own[key] for key in template["state"][0]}}
    resumed.load_state_dict(template)
    assert_same(resumed.torch_state_dict()["state"], saved.torch_state_dict()["state"])


def test_moments_beside_another_optimizers_codes_are_refused():
    _, optimizer = _stepped_convolution(torch.contiguous_format)
    mixed = optimizer.state_dict()
    mixed["state"] = {0: mixed["state"][0] | optimizer.torch_state_dict()["state"][0]}
    with pytest.raises(ValueError, match="in another form"):
        optimizer.load_state_dict(mixed)
