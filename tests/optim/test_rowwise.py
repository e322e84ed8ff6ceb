"""Row-wise Adagrad on every back end. Each width and option costs a compilation, so they recur."""

import copy
import doctest
import io
import json
import re

import pytest
import torch

from hwoptim import RowwiseAdagrad, rowwise_adagrad_
from hwoptim.cpu import row_sort
from hwoptim.reference import rowwise_adagrad_step
from hwoptim.rowwise import function, optimizer
from hwoptim.rowwise.update import RowUpdate
from tests.optim.helpers import NEAREST, assert_same, choose_backend
from tests.processes import CHECKOUT, environment, python

PLAIN = {"lr": 0.1, "eps": 0.1}
DECAYING = PLAIN | {"weight_decay": 0.5}
NARROW = [torch.float16, torch.bfloat16]


@pytest.fixture(params=["numba", "triton", "plain", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    choose_backend(request.param, monkeypatch)
    return request.param


@pytest.fixture
def set_threads():
    found = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(found)


def problem(device="cpu", *, rows=40, count=70, width=24, dtype=torch.float32):
    weight, grad = torch.randn(rows, width).to(dtype), torch.randn(count, width).to(dtype)
    return [t.to(device) for t in (weight, torch.rand(rows), torch.randint(rows, (count,)), grad)]


def cloned(tensors):
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def assert_near(found, wanted):
    found = [tensor.detach().cpu().double() for tensor in found]
    torch.testing.assert_close(found, list(wanted), rtol=1e-5, atol=1e-6)


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False)


def optimizer_for(weight, state, indices, grad, **options):
    param = torch.nn.Parameter(weight)
    param.grad = sparse(indices, grad, weight.shape)
    made = RowwiseAdagrad([param], **options)
    made.state[param]["sum"] = state
    return made


def test_the_reference_by_hand():
    tensors = (
        torch.ones(1, 2),
        torch.zeros(1),
        torch.tensor([0, 0]),
        torch.tensor([[3.0] * 2, [4] * 2]),
    )
    weight, state = rowwise_adagrad_step(*tensors, lr=1, eps=0)
    assert (weight[0, 0], state[0]) == pytest.approx((1 - 3 / 3 - 4 / 5, 25))
    counted = {"weight_decay": 0.5, "counter": torch.tensor([2]), "counter_halflife": 8}
    weight, state = rowwise_adagrad_step(*tensors, lr=1, eps=1, sum_duplicates=True, **counted)
    assert (weight[0, 0], state[0]) == pytest.approx((1 - 9 / 10, 81))


def test_the_examples():
    for module in (function, optimizer):
        assert doctest.testmod(module) == (0, 5 if module is optimizer else 3)
    (code,) = re.findall(
        r"# Row-wise Adagrad\n.*?```python\n(.*?)```",
        (CHECKOUT / "docs/hwoptim.md").read_text("utf-8"),
        re.S,
    )
    names = {}
    exec(code, names)
    assert names["state"].nonzero().flatten().tolist() == [3, 5]


def test_each_back_end_is_the_one_that_runs(backend, device):
    name = function.prepare(RowUpdate(*problem(device), 0.1, 0.1, 0.0, 16, False)).backend
    assert name.startswith("triton" if backend == "cuda" else backend)


@pytest.mark.parametrize(("width", "index_dtype"), [(24, torch.int32), (95, torch.int64)])
def test_duplicates_in_order_with_counted_decay(device, width, index_dtype):
    tensors = problem(device, width=width)
    tensors[2] = tensors[2].to(index_dtype)
    counter = torch.randint(-1, 5, (40,), device=device).to(index_dtype if width == 24 else float)
    options = DECAYING | {"counter": counter, "counter_halflife": 2}
    wanted, inputs = rowwise_adagrad_step(*tensors, **options), cloned(tensors[2:])
    rowwise_adagrad_(*tensors, **options)
    assert_near(tensors[:2], wanted)
    assert_same(tensors[2:], inputs)


@pytest.mark.parametrize("dtype", NARROW)
def test_16_bit_rows_are_rounded_to_nearest_at_each_occurrence(device, dtype):
    weight, state, indices, grad = problem(device, rows=8, count=20, dtype=dtype)
    single = cloned([weight, state])
    for entry in zip(indices.split(1), grad.split(1), strict=True):
        exact, exact_state = rowwise_adagrad_step(*single, *entry, **PLAIN)
        rowwise_adagrad_(*single, *entry, **PLAIN, **NEAREST)
        error = (single[0].cpu() - exact).abs() - (exact.to(dtype) - exact).abs()
        assert error.max() < 1e-6
        assert_near(single[1:], [exact_state])
    rowwise_adagrad_(weight, state, indices, grad, **PLAIN, **NEAREST)
    torch.testing.assert_close([weight, state], single, rtol=1e-6, atol=0)


def test_a_nan_stays_in_its_row(device):
    weight, state, _, grad = problem(device, count=2, dtype=torch.bfloat16)
    grad.view(torch.int16)[0, 5] = 0x7FFF
    rowwise_adagrad_(weight, state, torch.tensor([7, 8], device=device), grad, **PLAIN)
    assert weight.isnan().sum(1).tolist() == [24 * (row == 7) for row in range(40)]


def test_fp64_keeps_its_precision():
    weight, state, indices, grad = problem(dtype=torch.float64)
    tensors = weight, state.double(), indices, grad
    wanted = rowwise_adagrad_step(*tensors, **DECAYING)
    rowwise_adagrad_(*tensors, **DECAYING)
    torch.testing.assert_close(tensors[:2], wanted, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("summed", [False, True])
def test_threads_and_prefetch_change_no_bit(set_threads, summed):
    start = problem(rows=3000, count=50_000)
    start[2][::4] = 1234  # One row that spans several threads' stretches.
    options = DECAYING if summed else PLAIN
    results = []
    for threads, prefetch in ((1, 0), (2, 16), (3, 10**30)):
        set_threads(threads)
        tensors = cloned(start)
        if summed:
            optimizer_for(*tensors, **options, prefetch=prefetch).step()
        else:
            rowwise_adagrad_(*tensors, **options, prefetch=prefetch)
        results.append(tensors[:2])
    assert_same(results[1:], results[:1] * 2)
    wanted = rowwise_adagrad_step(*start, **options, sum_duplicates=summed)
    torch.testing.assert_close(results[0], list(wanted), rtol=2e-5, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("rows", [1, 2, 1000, 2**20 + 1, 2**40])
@pytest.mark.parametrize("count", [1, 24, 25, 603, 40_003])
def test_the_sort_is_torchs_stable_sort(rows, count):
    indices = (torch.rand(count, dtype=torch.float64) ** 4 * rows).long()
    indices[0] = rows - 1
    keys, bits = (
        torch.from_numpy(row_sort.sorted_keys(indices, rows).values),
        (count - 1).bit_length(),
    )
    assert_same([keys >> bits, keys & (1 << bits) - 1], list(indices.sort(stable=True)))


@pytest.mark.parametrize("skew", [1, 30])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_buckets_stay_unsorted_only_if_threads_can_share_them(skew, index_dtype):
    indices = (torch.rand(40_003) ** skew * 99_999).to(index_dtype)
    keys, unsorted_bits = row_sort.sorted_keys(indices, 100_000, shared_by=3)
    keys, bits = torch.from_numpy(keys), (len(indices) - 1).bit_length()
    assert (unsorted_bits > bits) == (skew == 1)
    order = (indices >> unsorted_bits - bits).argsort(stable=True)
    assert_same([keys >> bits, keys & (1 << bits) - 1], [indices[order].long(), order])


def test_unsorted_buckets_change_no_bit(set_threads, monkeypatch):
    start = problem(rows=200_000, count=40_003)
    start[2] -= start[2] % 64  # Each row that occurs does so a dozen times, in any thread's slice.
    results = [cloned(start) for _ in range(4)]
    for threads, tensors in zip((1, 2, 7), results, strict=False):
        set_threads(threads)
        rowwise_adagrad_(*tensors, **PLAIN)
    sort = row_sort.sorted_keys
    monkeypatch.setattr(row_sort, "sorted_keys", lambda *given, shared_by: sort(*given))
    rowwise_adagrad_(*results[-1], **PLAIN)
    assert_same(results[:-1], results[-1:] * 3)


def test_offsets_are_64_bit(tmp_path):
    # A file with holes, so that only the touched pages exist.
    words = torch.from_file(str(tmp_path / "table"), shared=True, size=2**31 + 24)
    weight, state = words.as_strided((3, 24), (2**30, 1)), torch.zeros(3)
    rowwise_adagrad_(weight, state, torch.tensor([2]).int(), torch.ones(1, 24), lr=0.25, eps=0)
    assert words[-24:].tolist() == [-0.25] * 24


@pytest.mark.parametrize("bad", [-1, 40, 2**32, -(2**63)])
def test_an_index_out_of_range_changes_nothing(device, bad):
    tensors, other = problem(device), torch.nn.Parameter(torch.ones(3, 24, device=device))
    tensors[2][-1], other.grad = bad, torch.ones_like(other)
    before = cloned(tensors)
    with pytest.raises(IndexError, match=f"Index {bad}, at position 69, .* 40 rows"):
        rowwise_adagrad_(*tensors, **PLAIN)
    both = RowwiseAdagrad([other, *optimizer_for(*tensors).param_groups[0]["params"]], **DECAYING)
    with pytest.raises(IndexError, match="position 69"):
        both.step()
    assert_same(tensors, before)
    assert (other == 1).all()
    assert not both.state


def test_no_indices_change_nothing(device):
    tensors = problem(device, count=0)
    before = cloned(tensors)
    rowwise_adagrad_(*tensors, **DECAYING)
    optimizer_for(*tensors, **DECAYING).step()
    assert_same(tensors, before)


@pytest.mark.parametrize("kind", ["packed", "transposed", "expanded", "strided", "aliased"])
def test_views_are_updated_in_place(device, kind):
    weight, state, indices, grad = problem(device, count=40)
    packed = torch.rand(40, 27, device=device)
    if kind == "packed":
        weight, state = packed[:, 1:25], packed[:, 25]
    elif kind == "transposed":
        weight = weight.T.contiguous().T
    elif kind == "expanded":
        grad = grad[:1].expand(40, 24)
    elif kind == "strided":
        indices, grad = indices.repeat_interleave(2)[::2], grad.T.contiguous().T
    else:
        grad = weight
    wanted = rowwise_adagrad_step(weight, state, indices, grad, **PLAIN)
    margins = packed[:, ::26].clone()
    rowwise_adagrad_(weight, state, indices, grad, **PLAIN)
    assert_near([weight, state], wanted)
    assert_same(packed[:, ::26], margins)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("weight", lambda t: t["weight"][0], r"shape \[rows, width\]"),
        ("weight", lambda t: t["weight"].int(), "weight must be torch.float64 or"),
        ("weight", lambda t: t["weight"][:1].expand(40, 24), "share memory"),
        ("weight", lambda t: t["weight"].as_strided((40, 24), (8, 1)), "share memory"),
        ("state", lambda t: t["state"][1:], r"shape \[40\]"),
        ("state", lambda t: t["state"].half(), "state must be torch.float32"),
        ("state", lambda t: t["state"].to("meta"), "state is on meta"),
        ("state", lambda t: t["weight"][:, 3], "shares memory with weight"),
        ("indices", lambda t: t["indices"].float(), "indices must be torch.int32"),
        ("indices", lambda t: t["indices"].tolist(), "must be a tensor"),
        ("indices", lambda t: freed(t["indices"]), "has been freed"),
        ("grad", lambda t: t["grad"][1:], r"shape \[70, 24\]"),
        ("grad", lambda t: t["grad"].to_sparse(), "dense"),
        ("counter", lambda t: t["state"].clone(), "both counter and counter_halflife"),
        ("lr", lambda t: -0.5, "Invalid lr"),
        ("eps", lambda t: float("nan"), "Invalid eps"),
        ("prefetch", lambda t: 1.5, "Invalid prefetch"),
    ],
)
def test_a_bad_argument_is_named(name, spoil, message):
    given = dict(zip(("weight", "state", "indices", "grad"), problem(), strict=True)) | PLAIN
    given[name] = spoil(given)
    # Not pytest.raises, whose report of a failure would print the freed tensor.
    try:
        rowwise_adagrad_(**given)
    except (TypeError, ValueError) as error:
        refusal = str(error)
    assert re.search(message, refusal)


def test_autograd_notices_the_write(device):
    weight, *rest = problem(device)
    loss = weight.requires_grad_().square().sum()
    rowwise_adagrad_(weight, *rest, **PLAIN)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("form", ["uncoalesced", "coalesced", "dense", "by element"])
def test_the_class_sums_duplicates_first(device, form):
    weight, state, indices, grad = problem(device)
    lr = torch.tensor([9.0])
    stepper = optimizer_for(weight, state, indices, grad, **DECAYING | {"lr": lr})
    (param,) = stepper.param_groups[0]["params"]
    lr.fill_(0.1)
    if form == "coalesced":
        param.grad = param.grad.coalesce()
    elif form == "by element":
        param.grad = param.grad.to_dense().to_sparse()
    elif form == "dense":
        param.grad = param.grad.to_dense()
        indices, grad = torch.arange(40), param.grad
    wanted = rowwise_adagrad_step(weight, state, indices, grad, **DECAYING, sum_duplicates=True)
    assert stepper.step(lambda: 7) == 7
    assert_near([param, state], wanted)
    assert stepper.state[param]["step"] == 1


def test_rows_of_one_element_are_torchs_adagrad(device):
    ours = [torch.randn(shape, device=device).requires_grad_() for shape in ((), (9,), (5, 1))]
    theirs = copy.deepcopy(ours)
    steppers = RowwiseAdagrad(ours, **DECAYING), torch.optim.Adagrad(theirs, **DECAYING)
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        for stepper in steppers:
            stepper.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_parameter_that_is_listed_twice_is_stepped_twice(device, memory_format):
    twice = torch.ones(3, 2, 2, 2, device=device).to(memory_format=memory_format)
    theirs = torch.ones(3, 8, device=device)
    for param in (twice, theirs):
        param.grad = torch.ones_like(param)
    made = RowwiseAdagrad([twice, twice], **PLAIN)
    made.step()
    torch.optim.Adagrad([theirs, theirs], **PLAIN, foreach=False).step()
    assert (made.state[twice]["sum"].tolist(), made.state[twice]["step"]) == ([2] * 3, 2)
    torch.testing.assert_close(twice.flatten(1), theirs)


@pytest.mark.parametrize("bad", [-1, 40, 2**32 + 1])
def test_an_index_that_is_checked_without_a_wait_is_still_kept_from_the_kernel(backend, bad):
    if backend == "cuda":
        pytest.skip("a device-side assertion would end the other tests")
    tensors = problem()
    tensors[2][5] = bad
    before = cloned(tensors)
    with pytest.raises((IndexError, RuntimeError), match="outside"):
        rowwise_adagrad_(*tensors, **PLAIN, check_indices=False)
    assert_same(tensors, before)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_row_is_all_under_the_first_index(device, memory_format):
    param = torch.randn(5, 2, 3, 4, device=device).to(memory_format=memory_format).requires_grad_()
    param.grad = torch.randn_like(param)
    start = param.flatten(1), torch.zeros(5), torch.arange(5), param.grad.flatten(1)
    wanted = rowwise_adagrad_step(*start, **DECAYING)
    stepper = RowwiseAdagrad([param], **DECAYING)
    stepper.step()
    assert_near([param.flatten(1), stepper.state[param]["sum"]], wanted)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_checkpoint_resumes_bit_for_bit(device, dtype):
    weight, _, indices, grad = problem(device, dtype=dtype)

    def train(stepper):
        (param,) = stepper.param_groups[0]["params"]
        for shift in range(3):
            param.grad = sparse(indices.roll(shift), grad, param.shape)
            stepper.step()
        return param, stepper.state_dict()["state"]

    unbroken = RowwiseAdagrad([torch.nn.Parameter(weight)], **DECAYING, prefetch=3)
    train(unbroken)
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    resumed = RowwiseAdagrad([torch.nn.Parameter(weight.clone())])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert resumed.state_dict()["param_groups"] == unbroken.state_dict()["param_groups"]
    copied, wanted = copy.deepcopy(unbroken), train(unbroken)
    assert_same([train(resumed), train(copied)], [wanted, wanted])
    assert wanted[1][0]["sum"].dtype == torch.float32


def test_an_element_wise_checkpoint_and_a_bad_group_are_refused():
    params = [torch.ones(4, 3, requires_grad=True)]
    stepper = RowwiseAdagrad(params, lr=0.5)
    with pytest.raises(ValueError, match=r"shape \[4, 3\] for a parameter of 4 rows"):
        stepper.load_state_dict(torch.optim.Adagrad(params).state_dict())
    assert stepper.param_groups[0]["lr"] == 0.5
    with pytest.raises(ValueError, match="Invalid weight_decay"):
        RowwiseAdagrad([{"params": params, "weight_decay": -1}])


@pytest.mark.slow
def test_the_triton_kernels_compile_to_128_bit_accesses_and_exact_arithmetic(tmp_path):
    pytest.importorskip("triton")
    env = environment(TRITON_CACHE_DIR=str(tmp_path))
    finished = python("-m", "tests.optim.compile_rowwise_for_gpus", env=env)
    assert finished.returncode == 0, finished.stderr
    kernels = json.loads(finished.stdout)
    assert len(kernels) == 14
    for name, instructions in kernels.items():
        text = " ".join(instructions)
        assert re.search(r"ld\.global\.v4\.b32", text), name
        assert re.search(r"st\.global\.v4\.b32", text), name
        assert not re.search(r"(div|sqrt)\.(approx|full)|cvt\.rz\.b?f16", text), name


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("form", ["function", "class"])
@pytest.mark.parametrize("accumulated", [1.0, 2.0**26], ids=["moving", "stalled"])
def test_by_default_16_bit_rows_keep_small_updates(device, dtype, form, accumulated):
    """Each is a sixteenth of a last place. The larger accumulator no longer moves."""
    weight, grad = torch.full((2, 40, 23), 1.5, dtype=dtype, device=device)
    state, indices = torch.full((40,), accumulated, device=device), torch.arange(40, device=device)
    last_place, steps = torch.finfo(dtype).eps, 16
    options = {"lr": last_place / 16 * accumulated**0.5, "eps": 0}
    grad = torch.full_like(grad, 2**-6 if accumulated == 1 else 1)
    options["lr"] /= float(grad[0, 0])
    stepper = optimizer_for(weight, state, indices, grad, **options)
    for _ in range(steps):
        if form == "class":
            stepper.step()
        else:
            rowwise_adagrad_(weight, state.data, indices, grad, **options)
    moved = (1.5 - weight.float()) / last_place
    # Independent draws make it binomial. The same draw each time would give a variance of 15.
    assert (float(moved.mean()), float(moved.var())) == pytest.approx((1, 15 / 16), abs=0.2)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_back_end_draws_the_same_numbers(device, dtype, monkeypatch):
    """The gradients are whole numbers, so that the accumulators' bits agree."""
    weight, _, indices, grad = problem(device, width=32, dtype=dtype)
    tensors = [weight, torch.ones(40, device=device), indices, (4 * grad).round()]
    plain = cloned(tensor.cpu() for tensor in tensors)
    rowwise_adagrad_(*tensors, **PLAIN, seed=5)
    monkeypatch.setattr(function, "kernels_for", lambda *_: None)
    rowwise_adagrad_(*plain, **PLAIN, seed=5)
    assert (tensors[0].cpu() != plain[0]).sum() <= 2


def test_a_scaler_serves_an_fp16_table():
    def train(dtype):
        table = torch.nn.Embedding.from_pretrained(
            torch.ones(3, 24, dtype=dtype), False, sparse=True
        )
        stepper = RowwiseAdagrad(table.parameters(), lr=0.25)
        scaler = torch.amp.GradScaler("cpu", 2.0**16)
        for size in (2**-26, float("inf")):
            scaler.scale(table(torch.tensor([1])).float().sum() * size).backward()
            scaler.step(stepper)
            scaler.update()
            stepper.zero_grad()
        return table.weight.float(), stepper.state[table.weight]

    torch.testing.assert_close(train(torch.float16), train(torch.float32), rtol=1e-3, atol=0)
