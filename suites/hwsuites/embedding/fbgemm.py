"""FBGEMM's row-wise Adagrad: the backward pass of its table-batched embedding, and its kernel."""

import ctypes
import sys
import timeit
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from hwbench.accelerators import accelerator_of
from hwbench.device_kinds import HOST
from hwbench.errors import UnavailableError
from hwbench.planning.protocol import Case
from hwbench.store.schema import Axes
from hwsuites.embedding.benchmark import fbgemm_generates_code
from hwsuites.embedding.updates import COUNTER_HALFLIFE, Table, Update
from hwsuites.rule_settings import Options

# A narrow table that a core's cache holds, so that only the instructions are timed.
_PILOT: Axes = {"width": 16, "dtype": "fp32", "index_dtype": "int32", "indices": "uniform"}
_PILOT_ROWS = 8192
# Healthy vector code is faster than the plain loop, so this leaves room for noise.
_STALLED_FROM = 1.5
# fbgemm::GenerateSparseAdaGrad(width, rowwise, prefetch, decays), for a C++ type of index.
_GENERATE = "_ZN6fbgemm21GenerateSparseAdaGradI{}EENS_22SparseAdaGradSignatureIT_E4TypeEibib"
_INDEX_TYPES = {torch.int32: "i", torch.int64: "l"}
_DEFAULT_PREFETCH = 16


class _Function(ctypes.Structure):
    """libstdc++'s std::function. `invoke` takes it and then each argument, all by reference."""

    _fields_ = (("closure", ctypes.c_void_p * 3), ("invoke", ctypes.c_void_p))


def operator(case: Case, table: Table, options: Options) -> Update:
    if case["dtype"] == "bf16":
        raise NotImplementedError("FBGEMM has no bf16 tables")
    generated = case["impl"] == "fbgemm" and fbgemm_generates_code(case.axes)
    on_cpu = accelerator_of(case.device).is_host
    if not (on_cpu or case["impl"] == "fbgemm"):
        raise NotImplementedError("FBGEMM's plain loop is for CPUs")
    run = _backward(table, options, force_loop=on_cpu and case["dtype"] == "fp32" and not generated)
    details: Axes = {"backend": "fbgemm"}
    if on_cpu:
        details["backend"] = f"fbgemm ({'generated code' if generated else 'plain loop'})"
        if generated:
            details |= _stalling()
    return Update(table, options, run, table.state, "summed", details)


def bare_kernel(case: Case, table: Table, options: Options) -> Update:
    """The generated code alone, which has no Python binding. It takes the entries in order."""
    if not (accelerator_of(case.device).is_host and sys.platform == "linux"):
        raise NotImplementedError("FBGEMM's bare kernel is called only on Linux's CPUs")
    folder = Path(_module("split_embedding_configs", table.weight.device).__file__).parent
    try:
        library = ctypes.CDLL(str(folder / "fbgemm.so"))
        generate = library[_GENERATE.format(_INDEX_TYPES[table.indices.dtype])]
    except (OSError, AttributeError) as error:
        raise UnavailableError("this FBGEMM does not export its kernel, as 1.8 does") from error
    generate.restype, decay = _Function, options["weight_decay"]
    kernel = generate(table.width, True, _DEFAULT_PREFETCH, bool(decay))
    tensors = table.weight, table.grad, table.state, table.indices
    arguments = (
        kernel,
        ctypes.c_int(table.rows),
        ctypes.c_uint64(table.weight.numel()),
        *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors),
        # It adds the step.
        *map(ctypes.c_float, (options["eps"], -options["lr"], decay)),
        ctypes.c_void_p(table.counter.data_ptr() if decay else None),
        ctypes.c_int64(int(COUNTER_HALFLIFE)),
    )
    invoke = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arguments))(kernel.invoke)
    run = partial(invoke, *map(ctypes.byref, arguments))
    details: Axes = {"backend": "fbgemm (bare kernel)", **_stalling()}
    return Update(table, options, run, table.state, "in order", details)


def _stalling() -> Axes:
    slowdown = generated_over_loop()
    return {"generated_over_loop": slowdown, "stalls": slowdown > _STALLED_FROM}


@cache
def generated_over_loop() -> float:
    """Measure the time of FBGEMM's generated code over that of its plain loop, on one thread.

    The generated code mixes legacy SSE into AVX, which costs some AMD CPUs hundreds of cycles a
    row. Everything else in the two paths, the sort included, is the same.
    """
    table, threads = Table(Case(_PILOT, HOST), _PILOT_ROWS), torch.get_num_threads()
    options = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.0}
    torch.set_num_threads(1)
    try:
        paths = [_backward(table, options, force_loop=loop) for loop in (False, True)]
        rounds = [[timeit.timeit(path, number=1) for path in paths] for _ in range(9)]
    finally:
        torch.set_num_threads(threads)
    generated, loop = map(min, zip(*rounds, strict=True))
    return round(float(generated / loop), 2)


def _module(name: str, device: torch.device) -> Any:
    try:
        return import_module(f"fbgemm_gpu.{name}")
    except (ImportError, OSError, AttributeError) as error:
        # A build for another torch fails as it loads. 1.6 goes with torch 2.11, and so on.
        release = int(torch.__version__.split(".")[1]) - 5
        package = "fbgemm-gpu-cpu" if accelerator_of(device).is_host else "fbgemm-gpu"
        raise UnavailableError(
            f"FBGEMM does not load ({type(error).__name__}): "
            f"pip install '{package}==1.{release}.*', the release for this torch"
        ) from error


def _backward(table: Table, options: Options, *, force_loop: bool) -> Callable[[], None]:
    device = table.weight.device
    training = _module("split_table_batched_embeddings_ops_training", device)
    common = _module("split_table_batched_embeddings_ops_common", device)
    configs = _module("split_embedding_configs", device)
    if accelerator_of(device).is_host:
        home, location = "host", common.EmbeddingLocation.HOST
    elif hasattr(torch.ops.fbgemm, "transpose_embedding_input"):
        home, location = "dev", common.EmbeddingLocation.DEVICE
    else:
        raise UnavailableError("this FBGEMM is built for CPUs: pip install fbgemm-gpu")
    # A table that two features share takes the plain loop, the fastest path that applies decay.
    features = 2 if force_loop else 1
    precision = configs.SparseType.from_dtype(table.weight.dtype)
    decay_mode = training.WeightDecayMode["L2" if options["weight_decay"] else "NONE"]
    bags = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, location, getattr(training.ComputeDevice, device.type.upper()))],
        feature_table_map=[0] * features,
        optimizer=configs.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=options["lr"],
        eps=options["eps"],
        weight_decay=options["weight_decay"],
        weight_decay_mode=decay_mode,
        stochastic_rounding=False,
        weights_precision=precision,
        output_dtype=precision,
        embedding_table_index_type=table.indices.dtype,
        embedding_table_offset_type=table.indices.dtype,
        device=device,
    )
    getattr(bags, f"weights_{home}").data = table.weight.view(-1)
    getattr(bags, f"momentum1_{home}").data = table.state

    # Bags of one index each. Indices go feature by feature, and the gradient sample by sample.
    indices = table.indices.view(-1, features).T.flatten()
    offsets = torch.arange(table.rows + 1, dtype=indices.dtype, device=device)
    with torch.enable_grad():
        result = torch.autograd.graph.get_gradient_edge(bags(indices, offsets))
    grad = table.grad.view(-1, features * table.width)
    return partial(torch.autograd.backward, [result], [grad], retain_graph=True)
