"""The rows of hwoptim: each optimizer, and then AdamW with one option at a time."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32, float64
from torch.nn import Parameter

from benchmarks.gaps import Checkout, Row, Work
from hwbench import Case
from hwbench.timing.clocks import least_seconds
from hwoptim.formats import format_of
from hwsuites.controls import stream_control
from hwsuites.embedding.cases import bind_probe
from hwsuites.embedding.updates import Table
from hwsuites.optimizer.shapes import MATRICES

_DRAW = random.Random(0).randrange
_BLOCK = [(1761, 587), (587, 587), (2351, 587), (587, 2351)]
# No kernel was tuned on any of these but GPT-2's.
INPUTS = {
    "small": [(37, 41)],
    "47k": [(211, 223)],
    "600k": [(769, 787)],
    "many": [(_DRAW(3, 70), _DRAW(9, 70)) for _ in range(701)],
    "large": [(10_007, 587), *[*_BLOCK, (587, 1), (2351, 1)] * 4],
    "57 alike": [(47, 61)] * 57,
    "one block": _BLOCK,
    "GPT-2": MATRICES["gpt2-matrices"],
}
# The others overflow the cache, or take too long for it to matter.
_MAY_BE_WARM = "small", "47k", "600k", "many", "57 alike"
# Below these, a call's fixed cost is all that a probe would time.
_HAVE_A_CEILING = "600k", "many", "large"

Make = Callable[[list[Any]], torch.optim.Optimizer]
# Builds an optimizer on the parameters, and gives the work to time.
Use = Callable[[Make, list[Parameter]], Work]


@lru_cache(1)
def _values(size: str) -> list[tuple[Tensor, Tensor]]:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return [(0.02 * normal(shape), 0.01 * normal(shape)) for shape in INPUTS[size]]


def _parameter(weight: Tensor, grad: Tensor) -> Parameter:
    param = Parameter(weight)
    param.grad = grad
    return param


def _parameters(size: str, dtype: torch.dtype) -> list[Parameter]:
    return [_parameter(*(t.to(dtype, copy=True) for t in pair)) for pair in _values(size)]


def _stepping(optimizer: torch.optim.Optimizer, gradient_passes: int = 1) -> Work:
    """Gradients are read, and the weights and all state are read and written."""
    optimizer.step()
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = [t for each in optimizer.state.values() for t in each.values() if torch.is_tensor(t)]
    rewritten = sum(tensor.nbytes for tensor in (*params, *state))
    read = gradient_passes * sum(param.grad.nbytes for param in params)
    return Work(optimizer.step, bytes_moved=read + 2 * rewritten)


def plain(make: Make, params: list[Parameter]) -> Work:
    return _stepping(make(params))


def clipped_inside(make: Make, params: list[Parameter]) -> Work:
    return _stepping(make(params, max_grad_norm=1.0), gradient_passes=2)


def clipped_before(make: Make, params: list[Parameter]) -> Work:
    optimizer, clip = make(params), torch.nn.utils.clip_grad_norm_
    return Work(lambda: (clip(params, 1.0, foreach=True), optimizer.step()))


def scaled(make: Make, params: list[Parameter]) -> Work:
    """At a scale of 1, so that unscaling leaves the gradients fit for the next round."""
    optimizer = make(params, fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=1 << 30)
    scaler.scale(torch.ones(()))
    work = _stepping(optimizer, gradient_passes=3)
    return work._replace(run=lambda: (scaler.step(optimizer), scaler.update()))


def _backward(params: list[Parameter]) -> Callable[[], None]:
    grads = [param.grad for param in params]
    for param in params:
        param.grad = None
    return partial(torch.autograd.backward, params, grads)


def released(make: Make, params: list[Parameter]) -> Work:
    backward, optimizer = _backward(params), make(params, release_gradients=True)
    return Work(lambda: (backward(), optimizer.step()))


def stepped_in_hooks(make: Make, params: list[Parameter]) -> Work:
    def step(param: Tensor) -> None:
        optimizers[param].step()
        param.grad = None

    optimizers = {param: make([param]) for param in params}
    for param in params:
        param.register_post_accumulate_grad_hook(step)
    return Work(_backward(params))


def through_masters(make: Make, params: list[Parameter]) -> Work:
    masters = [_parameter(p.detach().float(), p.grad.float()) for p in params]
    optimizer = make(masters)

    @torch.no_grad()
    def run() -> None:
        torch._foreach_copy_([m.grad for m in masters], [p.grad for p in params])
        optimizer.step()
        torch._foreach_copy_(params, masters)

    return Work(run)


def grouped(make: Make, params: list[Parameter]) -> Work:
    return _stepping(make([{"params": [param]} for param in params]))


def channels_last(make: Make, params: list[Parameter]) -> Work:
    def kernel(matrix: Tensor) -> Tensor:
        kernels = matrix.detach()[:, : matrix.shape[1] // 9 * 9].unflatten(1, (-1, 3, 3))
        return kernels.contiguous(memory_format=torch.channels_last)

    return plain(make, [_parameter(kernel(p), kernel(p.grad)) for p in params if p.shape[1] > 8])


@cache
def _mesh() -> Any:
    """Of one rank, with no network: a step sends nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    return torch.distributed.init_device_mesh("cpu", (1,))


def sharded(make: Make, params: list[Parameter]) -> Work:
    from torch.distributed.tensor import DTensor, Shard

    spread = partial(DTensor.from_local, device_mesh=_mesh(), placements=[Shard(0)])
    return Work(make([_parameter(spread(p.detach()), spread(p.grad)) for p in params]).step)


def built_anew(make: Make, params: list[Parameter]) -> Work:
    return Work(lambda: make(params).step())


def saved(make: Make, params: list[Parameter]) -> Work:
    (optimizer := make(params)).step()
    return Work(optimizer.state_dict)


def loaded(make: Make, params: list[Parameter]) -> Work:
    """With the next step, which is where some of a load's cost falls."""
    (optimizer := make(params)).step()
    checkpoint = copy.deepcopy(optimizer.state_dict())
    return Work(lambda: (optimizer.load_state_dict(checkpoint), optimizer.step()))


def _streams(bytes_moved: int) -> Work:
    """Read one flat stream and rewrite three."""
    read, *written = ([torch.ones(bytes_moved // 28)] for _ in range(4))
    return Work(stream_control(read, written).run, label="streaming")


def _ours(
    name: str, options: dict[str, Any], use: Use, size: str, dtype: torch.dtype, checkout: Checkout
) -> Work:
    with checkout.imported() as hwoptim:
        return use(partial(getattr(hwoptim, name), **options), _parameters(size, dtype))


def _caches(size: str) -> tuple[str, ...]:
    return ("warm", "cold") if size in _MAY_BE_WARM else ("cold",)


def _row(
    title: str,
    size: str,
    dtype: torch.dtype = float32,
    *,
    name: str = "AdamW",
    options: dict[str, Any] | None = None,
    use: Use = plain,
    peer_name: str | None = None,
    peer_options: dict[str, Any] | None = None,
    peer_use: Use | None = None,
    peer_dtype: torch.dtype | None = None,
) -> Row:
    """What is not said of the peer is as for ours."""
    options, peer_name, peer_dtype = options or {}, peer_name or name, peer_dtype or dtype

    def peer() -> Work:
        given = options if peer_options is None else peer_options
        make = partial(getattr(torch.optim, peer_name), **given, fused=True)
        label = f"fused {peer_name}, {format_of(peer_dtype).name}"
        label += f", {peer_use.__name__.replace('_', ' ')}" if peer_use else ""
        return (peer_use or use)(make, _parameters(size, peer_dtype))._replace(label=label)

    def local(_: int) -> Work:
        import hwoptim

        return plain(hwoptim.AdamW, _parameters(size, dtype))._replace(label="local tensors")

    ceiling = local if use is sharded else None
    if size in _HAVE_A_CEILING and use not in (sharded, released, built_anew, saved, loaded):
        ceiling = _streams
    ours = partial(_ours, name, options, use, size, dtype)
    return Row(f"{name} {title}, {size}", ours, peer, ceiling, _caches(size))


def _elementwise(size: str) -> Iterator[Row]:
    row, momentum = partial(_row, size=size), {"momentum": 0.9}
    for title, dtype in {"fp32": float32, "bf16": bfloat16, "fp16": float16}.items():
        yield row(title, dtype=dtype)
        # torch 2.13's fused SGD skips most 16-bit weights on a CPU, so it is timed in fp32.
        beside_sgd = partial(row, dtype=dtype, peer_name="SGD", peer_dtype=float32)
        yield beside_sgd(f"{title} momentum", name="SGD", options=momentum)
        # torch has no Lion. SGD with momentum keeps as much state.
        yield beside_sgd(title, name="Lion", peer_options=momentum)
    yield row("fp32", name="Adam", options={"weight_decay": 0.01})
    yield row("fp32", name="SGD")
    if size not in ("small", "many", "large"):
        return

    yield row("fp64", dtype=float64)
    ours_alone = partial(row, peer_options={})
    # Their point is fp32's training in less memory, so fp32 is their peer.
    lean = partial(ours_alone, peer_dtype=float32)
    for title, dtype in {"bf16": bfloat16, "fp16": float16}.items():
        as_torch = {"weight_update": "nearest", "state_dtype": dtype}
        yield ours_alone(f"{title} nearest", dtype=dtype, options=as_torch)
        for how in ("kahan", "master", "master24"):
            yield lean(f"{title} {how}", dtype=dtype, options={"weight_update": how})
    int8 = {"state_dtype": "int8"}
    yield lean("fp32 int8", options=int8)
    yield lean("bf16 int8", dtype=bfloat16, options=int8)
    yield lean("bf16 master24 int8", dtype=bfloat16, options=int8 | {"weight_update": "master24"})
    yield lean("fp32 with bf16 state", options={"state_dtype": bfloat16})
    yield lean("bf16 with fp32 state", dtype=bfloat16, options={"state_dtype": float32})
    yield row("amsgrad", options={"amsgrad": True})
    yield row("max_grad_norm", use=clipped_inside, peer_use=clipped_before)
    yield row("GradScaler", use=scaled)
    yield row("release_gradients", use=released, peer_use=stepped_in_hooks)
    yield ours_alone("offload", dtype=bfloat16, options={"offload": True}, peer_use=through_masters)
    rate = {"lr": torch.tensor(1e-3)}
    yield row("capturable, tensor lr", options=rate | {"capturable": True}, peer_options=rate)
    yield row("a group for each tensor", use=grouped)
    yield row("channels_last", use=channels_last)
    yield row("DTensor shards", use=sharded)
    yield row("built and stepped once", use=built_anew)
    yield row("state_dict", use=saved)
    yield row("load_state_dict and step", use=loaded)
    yield ours_alone("int8 state_dict", options=int8, use=saved)
    yield ours_alone("int8 load_state_dict and step", options=int8, use=loaded)


def _muon_peer(size: str) -> Work:
    """torch's Muon or, where fp32 multiplies faster than its bf16, the same loop in fp32."""
    params = _parameters(size, float32)
    squares = [torch.ones(256, 256, dtype=dtype) for dtype in (float32, bfloat16)]
    in_fp32, in_bf16 = least_seconds([partial(torch.mm, x, x) for x in squares], rounds=3)
    if in_bf16 < in_fp32:
        return Work(torch.optim.Muon(params).step, label="torch's Muon")
    momenta = list(map(torch.zeros_like, params))

    @torch.no_grad()
    def run() -> None:
        for param, momentum in zip(params, momenta, strict=True):
            x, tallness = param.grad.lerp(momentum.lerp_(param.grad, 0.05), 0.95), 1.0
            if is_tall := len(x) > x.shape[1]:
                x, tallness = x.T, len(x) / x.shape[1]
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            param.mul_(1 - 1e-4).add_(x.T if is_tall else x, alpha=-1e-3 * math.sqrt(tallness))

    return Work(run, label="torch's loop in fp32")


def _muon() -> Iterator[Row]:
    def row(title: str, size: str, dtype: torch.dtype = float32, **options: Any) -> Row:
        ours, peer = partial(_ours, "Muon", options, plain, size, dtype), partial(_muon_peer, size)
        return Row(f"Muon {title}, {size}", ours, peer, None, _caches(size), size == "GPT-2")

    for size in ("small", "57 alike", "many", "600k", "one block", "GPT-2"):
        yield row("ns_dtype=auto", size, ns_dtype="auto")
    for size in ("small", "57 alike"):
        yield row("by default", size)
        yield row("bf16 ns_dtype=auto", size, bfloat16, ns_dtype="auto")


def _rowwise(size: str, rows: int, width: int, dtype: str = "fp32") -> Iterator[Row]:
    axes = {"width": width, "dtype": dtype, "indices": "uniform", "index_dtype": "int64"}

    def function(checkout: Checkout) -> Work:
        with checkout.imported() as hwoptim:
            return Work(partial(hwoptim.rowwise_adagrad_, *table().operands, lr=0.05))

    def optimizer(checkout: Checkout) -> Work:
        with checkout.imported() as hwoptim:
            return Work(hwoptim.RowwiseAdagrad([table().sparse_parameter()]).step)

    def peer() -> Work:
        step = torch.optim.Adagrad([table().sparse_parameter()]).step
        unchecked = torch.sparse.check_sparse_tensor_invariants(enable=False)
        return Work(unchecked(step), label="torch's sparse Adagrad")

    def ceiling(_: int) -> Work:
        run = bind_probe(table(), presorted=False, reads_counter=False)
        return Work(run, label="random row access")

    table = partial(_table, rows, tuple(axes.items()))
    # On a large table torch takes seconds.
    beside = (peer, None) if size != "large" else (None, ceiling)
    for name, ours in {"rowwise_adagrad_": function, "RowwiseAdagrad": optimizer}.items():
        yield Row(f"{name} {dtype} {rows} x {width}, {size}", ours, *beside, _caches(size))


@lru_cache(1)
def _table(rows: int, axes: tuple[tuple[str, Any], ...]) -> Table:
    return Table(Case(dict(axes), "cpu"), rows)


def rows() -> Iterator[Row]:
    for size in ("small", "47k", "600k", "many", "large"):
        yield from _elementwise(size)
    yield from _muon()
    yield from _rowwise("small", 257, 19)
    yield from _rowwise("many", 20_011, 43)
    for shape in ((1_500_007, 16), (1_500_007, 27), (400_009, 101), (1_000_003, 38, "bf16")):
        yield from _rowwise("large", *shape)
