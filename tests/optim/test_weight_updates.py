"""Master weights, Kahan compensation and stochastic rounding, on every back end."""

import functools

import numba
import pytest
import torch

from hwoptim import AdamW, Lion, backends
from hwoptim.cpu import elements, kernel, storage
from hwoptim.kernels import group_key, mix, step_key
from tests.optim.helpers import (
    SENSITIVE,
    assert_same,
    new_gradients,
    parameter,
    take_steps,
    through_a_file,
    twins,
)

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("optimizer_class", [AdamW, Lion])
@pytest.mark.parametrize(
    ("how", "moved", "tolerance"),
    [("nearest", 0, 0), ("kahan", 0.1, 0.003), ("master", 0.1, 0.002), ("stochastic", 0.1, 0.003)],
)
def test_a_bf16_weight_given_1000_updates_of_1e_4(
    backend, device, optimizer_class, how, moved, tolerance
):
    if backend in ("triton", "portable"):
        pytest.skip("too slow, or the same kernel: the tests below tie it to the others")
    param = torch.ones(512, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    options = {"lr": 1e-4, "betas": (0.0, 0.0), "weight_decay": 0}
    optimizer = optimizer_class([param], weight_update=how, **options)
    for _ in range(1000):
        optimizer.step()
    assert 1 - param.double().mean().item() == pytest.approx(moved, abs=tolerance)


@pytest.mark.parametrize("dtype", HALVES)
def test_master_weights_follow_torchs_fp32_step(device, dtype):
    ours = [parameter(1100, dtype=dtype, device=device)]
    theirs = [ours[0].detach().float()]
    optimizer = AdamW(ours, weight_update="master", state_dtype=torch.float32, **SENSITIVE)
    reference = torch.optim.AdamW(theirs, **SENSITIVE)
    for _ in range(3):
        new_gradients(ours)
        theirs[0].grad = ours[0].grad.float()
        optimizer.step()
        reference.step()
    master = optimizer.state[ours[0]]["master_param"]
    torch.testing.assert_close(master, theirs[0])
    assert_same(ours[0].detach(), master.to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
def test_kahan_keeps_what_rounding_drops(device, dtype):
    param = parameter(1100, dtype=dtype, device=device)
    exact = param.detach().double()
    optimizer = Lion([param], lr=1e-4, weight_decay=1, weight_update="kahan")
    for _ in range(4):
        optimizer.step()
        exact = exact * (1 - 1e-4) - 1e-4 * param.grad.sign().double()
    kept = param.detach().double() + optimizer.state[param]["compensation"].double()
    unit = torch.finfo(dtype).eps * exact.abs()
    assert ((kept - exact).abs() <= unit / 100 + 2e-7).all()
    assert ((param - exact).abs() <= 0.51 * unit + 2e-7).all()


def round_at_random(dtype, device, starts, lr, **options):
    """Lion takes `lr` from each, which gives a row of results per start."""
    param = torch.tensor(starts, dtype=dtype, device=device)[:, None].repeat(1, 4099)
    param.grad = torch.ones_like(param)
    Lion([param], lr=lr, weight_update="stochastic", **options).step()
    return param.double().cpu()


@pytest.mark.parametrize("state_dtype", [None, torch.float32])
@pytest.mark.parametrize(
    ("dtype", "ulp", "starts"),
    [
        (torch.bfloat16, 2.0**-7, [1.5, -1.5, 2.0, -1.0]),
        (torch.float16, 2.0**-10, [1.5, -1.5, 2.0, -1.0]),
        (torch.float16, 2.0**-24, [0.0, 2.0**-24, 2.0**-14, -(2.0**-20)]),
    ],
    ids=["bf16", "fp16", "fp16 denormals"],
)
def test_a_value_goes_to_a_neighbour_as_often_as_it_is_near(
    device, dtype, ulp, starts, state_dtype
):
    results = round_at_random(dtype, device, starts, 0.25 * ulp, state_dtype=state_dtype)
    falls = (torch.tensor(starts, dtype=torch.float64)[:, None] - results) / ulp
    assert falls.unique().tolist() == [0, 1]
    assert (falls.mean(1) - 0.25).abs().max() < 0.025
    neighbours = torch.stack([falls.flatten()[:-1], falls.flatten()[1:]])
    assert neighbours.corrcoef()[0, 1].abs() < 0.03


@pytest.mark.parametrize("dtype", HALVES)
def test_exact_and_non_finite_values_are_never_moved(backend, device, dtype):
    param = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16, device=device).view(dtype)
    # The interpreter misreads bf16 denormals.
    param = param[
        ~(param.abs() < torch.finfo(torch.bfloat16).smallest_normal * (backend == "triton"))
    ]
    param = torch.cat([param, param.new_tensor([torch.inf, -torch.inf, torch.finfo(dtype).max])])
    wanted, param.grad = param.clone(), torch.zeros_like(param)
    Lion([param], weight_update="stochastic").step()
    assert_same(param, wanted)


def test_moments_are_rounded_at_random_too_so_that_bf16_can_decay(device):
    param = torch.ones(4096, dtype=torch.bfloat16, device=device)
    param.grad = torch.zeros_like(param)
    optimizer = AdamW([param], betas=(0.999, 0.999), weight_update="stochastic")
    moments = [torch.ones_like(param) for _ in range(2)]
    optimizer.state[param].update(exp_avg=moments[0], exp_avg_sq=moments[1])
    for _ in range(5):
        optimizer.step()
    assert [m.double().mean().item() for m in moments] == pytest.approx([0.999**5] * 2, abs=3e-4)


def test_the_noise_is_the_documented_function_of_seed_group_position_step_and_index(device):
    assert mix(1) == 0x514E28B7  # MurmurHash3 of no bytes, with seed 1.
    params = [torch.full((n,), 1.5, dtype=torch.bfloat16, device=device) for n in (3, 5, 70_003)]
    for param in params:
        param.grad = torch.ones_like(param)
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    optimizer = Lion(groups, lr=2.0**-9, weight_update="stochastic", seed=2**40 + 7)
    optimizer.state[params[2]]["step"] = 8
    optimizer.step()
    key = step_key(group_key(2**40 + 7, 1), 1, 9)
    noise = [mix(key + index // 2) >> 16 * (index % 2) & 0xFFFF for index in range(70_003)]
    # Three quarters of a unit are dropped, so a quarter of a unit of noise makes it up again.
    assert (params[2] == 1.5).tolist() == [bits >= 0x4000 for bits in noise]


def test_seeds_differ_and_the_default_is_the_same_in_every_process():
    def result(**options):
        torch.seed()
        return round_at_random(torch.bfloat16, "cpu", [1.5], 2.0**-8, **options)

    assert_same(result(), result(seed=0))
    assert 0.4 < (result(seed=1) != result(seed=2)).double().mean() < 0.6


@pytest.mark.parametrize("dtype", HALVES)
def test_every_back_end_and_thread_count_rounds_alike(device, dtype, monkeypatch):
    def step(where):
        torch.manual_seed(0)
        start = [parameter(*shape, dtype=dtype) for shape in ((33,), (70, 1001))]
        params = [param.detach().to(where) for param in start]
        for param, source in zip(params, start, strict=True):
            param.grad = source.grad.to(where)
        optimizer = Lion(params, lr=1e-3, betas=(0.5, 0.25), weight_update="stochastic")
        optimizer.step()
        return [t.cpu() for t in (*params, *(optimizer.state[p]["exp_avg"] for p in params))]

    found, threads = step(device), torch.get_num_threads()
    monkeypatch.setitem(backends.PACKAGES, "cpu", "hwoptim.cpu")
    torch.set_num_threads(1 if threads > 1 else 3)
    try:
        assert_same(found, step("cpu"))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("how", ["kahan", "master", "stochastic"])
def test_fp32_weights_in_the_same_group_step_as_ever_and_need_nothing_more(device, how):
    ours = [parameter(70, dtype=dtype, device=device) for dtype in (torch.float32, torch.bfloat16)]
    theirs = twins(ours[:1])
    optimizer, reference = Lion(ours, weight_update=how), Lion(theirs)
    for _ in range(2):
        optimizer.step()
        reference.step()
    assert_same(ours[:1], theirs)
    assert optimizer.state[ours[0]].keys() == {"exp_avg", "step"}


def test_a_master_copy_that_was_not_kept_up_is_not_used_again():
    param = torch.ones(4, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = Lion([param], lr=0.125)
    for how in ("master", "nearest", "master"):
        optimizer.param_groups[0]["weight_update"] = how
        optimizer.step()
    assert param.tolist() == [0.625] * 4


@pytest.mark.parametrize(
    ("optimizer_class", "dtype", "options"),
    [
        (Lion, torch.float16, {"state_dtype": torch.float32, "maximize": True, "capturable": True}),
        (Lion, torch.bfloat16, {"weight_update": "kahan", "max_grad_norm": 0.5}),
        (Lion, torch.bfloat16, {"weight_update": "master"}),
        (AdamW, torch.bfloat16, {"weight_update": "stochastic", "seed": 5, "max_grad_norm": 2}),
        (AdamW, torch.float16, {"weight_update": "master", "state_dtype": torch.float32}),
    ],
)
def test_every_option_survives_save_and_load_bit_for_bit(device, optimizer_class, dtype, options):
    unbroken = [parameter(size, dtype=dtype, device=device) for size in (70, 3)]
    first = optimizer_class(unbroken, lr=3e-3, **options)
    take_steps(3, first)
    resumed = twins(unbroken)
    second = optimizer_class(resumed)
    second.load_state_dict(through_a_file(first))
    assert second.param_groups[0].items() >= options.items()
    take_steps(3, first, second)
    assert_same(resumed, unbroken)
    assert_same(second.state_dict()["state"], first.state_dict()["state"])


@pytest.mark.parametrize("usable", [[], ["f16c"]])
def test_fp16_is_rounded_alike_with_fewer_of_x86s_conversions(monkeypatch, usable):
    def step():
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
        every.grad = torch.ones_like(every)
        Lion([every], lr=1e-8, weight_decay=1e5, weight_update="stochastic").step()
        return every

    wanted = step()
    has = storage.target_has
    compile_for(monkeypatch, storage, lambda feature: feature in usable and has(feature))
    assert_same(step(), wanted)


def compile_for(monkeypatch, module, target_has):
    def never_cached(loop, signature, _):
        return numba.cfunc(signature, error_model="numpy")(loop)

    monkeypatch.setattr(module, "target_has", target_has)
    monkeypatch.setattr(kernel, "compile_callback", never_cached)
    monkeypatch.setattr(kernel, "compiled_rule", functools.cache(kernel.compiled_rule.__wrapped__))


def test_kahan_summation_is_the_same_with_and_without_avx512s_loop(monkeypatch):
    def steps():
        every = torch.arange(-(2**15), 2**15 - 3, dtype=torch.int16).view(torch.bfloat16)
        every.grad = torch.ones_like(every)
        optimizer = AdamW([every], weight_update="kahan")
        for _ in range(3):
            optimizer.step()
        return torch.stack([every, optimizer.state[every]["compensation"]])

    wanted = steps()
    compile_for(monkeypatch, elements, lambda feature: not storage.target_has(feature))
    assert_same(steps(), wanted)


def test_fp16_overflows_when_it_is_rounded_at_random_too(device):
    assert round_at_random(torch.float16, device, [-65504, 0], 7e4).unique().tolist() == [
        -torch.inf
    ]


def test_parameters_that_share_memory_cannot_have_master_weights():
    param = parameter(4, dtype=torch.bfloat16)
    alias = torch.nn.Parameter(param.data)
    alias.grad = param.grad
    with pytest.raises(RuntimeError, match="share memory"):
        Lion([param, alias], weight_update="master").step()
