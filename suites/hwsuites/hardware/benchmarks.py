"""The declarations of the benchmarks that characterise a device."""

from functools import partial
from typing import TYPE_CHECKING

from hwbench.planning.protocol import Case, Refined, Timed, Untimed, benchmark
from hwsuites import DTYPES_IF_OMITTED, ITEMSIZES, Deferred
from hwsuites.gemm.generations import FP8_FORMATS
from hwsuites.hardware.report.memory import WORKING_SET_METRICS
from hwsuites.hardware.report.peaks import PEAK_METRICS, SUSTAINED_METRICS
from hwsuites.hardware.report.tensor_cores import PROBE_METRICS

if TYPE_CHECKING:
    from hwsuites.gemm import crafted, products
    from hwsuites.hardware import costs, memory, peak
else:
    crafted = Deferred("hwsuites.gemm.crafted")
    products = Deferred("hwsuites.gemm.products")
    costs = Deferred("hwsuites.hardware.costs")
    memory = Deferred("hwsuites.hardware.memory")
    peak = Deferred("hwsuites.hardware.peak")

_PRECISIONS_IF_OMITTED = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp16-accumulation")
PRECISIONS = [*_PRECISIONS_IF_OMITTED, *FP8_FORMATS]
# From 8 KiB to 3 GiB, in steps of about half an octave.
WORKING_SETS = {
    f"{count}{unit}": count * factor
    for unit, factor, counts in (
        ("KiB", 1 << 10, (8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)),
        ("MiB", 1 << 20, (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)),
        ("MiB", 1 << 20, (384, 512, 768)),
        ("GiB", 1 << 30, (1, 1.5, 2, 3)),
    )
    for count in counts
}
TRANSFER_SIZES = {"4KiB": 4 << 10, "1MiB": 1 << 20, "256MiB": 256 << 20}


@Refined(tries_set_up=True, graphs=True)
@benchmark(axes={"impl": ["copy", "triad", "inplace", "inplace-prefetch", "read"]})
def bandwidth(case: Case) -> Timed:
    """Streaming over buffers far larger than the cache."""
    streams = case.shared("streams", lambda: memory.Streams(case.device))
    return streams.probe(case["impl"])


@Refined(compared=("size",), tries_set_up=True, cache=["warm"])
@benchmark(axes={"size": list(WORKING_SETS)}, metrics=WORKING_SET_METRICS)
def working_set(case: Case) -> Timed:
    """Reading one buffer over and over, by its size: the caches show as steps."""
    return memory.reread(case, int(WORKING_SETS[case["size"]]))


@Refined(
    compared=("workers",), ratios={"speedup": {"workers": 1}}, tries_set_up=True, cache=["cold"]
)
@benchmark(axes={"workers": [1, 2, 4, 8, 16, 32, 64, 128, "all"]})
def bandwidth_scaling(case: Case) -> Timed:
    """Reading from memory, by the number of CPU threads or GPU thread blocks."""
    return memory.read_with_workers(case)


def _try_precision(case: Case) -> None:
    if case["precision"] in FP8_FORMATS:
        products.require_fp8_units(case.device)


_by_precision = partial(
    Refined,
    compared=("precision",),
    if_omitted={"precision": _PRECISIONS_IF_OMITTED},
    trial=_try_precision,
    cache=["warm"],
)


@_by_precision(ratios={"speedup": {"precision": "fp32"}})
@benchmark(axes={"precision": PRECISIONS}, metrics=PEAK_METRICS)
def peak_gemm(case: Case) -> Timed:
    """The fastest matrix product in each precision, over layouts and sizes."""
    return peak.peak_product(case["precision"], case.device)


# The bursts and their rests take 3 s.
@_by_precision(least_seconds=lambda case: float(case["seconds"]) + 3)
@benchmark(
    axes={"seconds": [3, 15, 60, 240], "precision": PRECISIONS},
    defaults={"seconds": 15},
    metrics=SUSTAINED_METRICS,
)
def sustained(case: Case) -> Untimed:
    """The peak product's rate in short bursts, and under unbroken load."""
    return peak.burst_and_soak(case)


@Refined(compared=("inputs",), tries_set_up=True, cache=["warm"])
@benchmark(axes={"inputs": ["fp16", "bf16", "tf32", *FP8_FORMATS]}, metrics=PROBE_METRICS)
def tensor_cores(case: Case) -> Untimed:
    """How the tensor cores add up, found with crafted inputs, and which generation does that."""
    return crafted.tensor_core_probe(case["inputs"], case.device)


@Refined(compared=("launch",), host_bound=True, tries_set_up=True, cache=["warm"])
@benchmark(axes={"launch": ["single", "queued", "graph", "thread-pool"]})
def launch_latency(case: Case) -> Timed:
    """Starting work that takes no time itself."""
    return costs.launches(case["launch"], case.device)


@Refined(
    compared=("host_memory",),
    ratios={"speedup": {"host_memory": "pageable"}},
    host_clock=True,
    tries_set_up=True,
    cache=["warm"],
)
@benchmark(
    axes={
        "direction": ["to-device", "to-host"],
        "size": list(TRANSFER_SIZES),
        "host_memory": ["pinned", "pageable"],
    },
    memory=lambda case: TRANSFER_SIZES[case["size"]],
)
def transfer(case: Case) -> Timed:
    """One copy between the host and a GPU."""
    from hwbench.accelerators import accelerator_of

    if accelerator_of(case.device).is_host:
        raise NotImplementedError("a CPU has no device memory to copy to")
    return costs.copy_across(case, TRANSFER_SIZES[case["size"]])


@Refined(compared=("dtype", "direction"), tries_set_up=True)
@benchmark(axes={"dtype": ["fp16", "bf16"], "direction": ["from-fp32", "to-fp32"]})
def conversion(case: Case) -> Timed:
    """Converting between fp32 and 16 bits: from memory when cold, within the cache when warm."""
    return costs.convert(case)


@Refined(compared=("fill",), tries_set_up=True, cache=["cold"])
@benchmark(
    axes={"fill": ["existing", "new", "dropout-mask"]},
    memory=lambda case: 128 << 20,
    method_version=2,
)
def filling(case: Case) -> Timed:
    """Writing a large tensor: one that exists, a new one, or a mask of random draws."""
    return costs.fill(case)


@Refined(
    compared=("dtype", "inputs"),
    if_omitted={"dtype": DTYPES_IF_OMITTED},
    ratios={"slowdown": {"inputs": "normal"}},
    cache=["warm"],
)
@benchmark(
    axes={"op": ["mul", "linear"], "dtype": list(ITEMSIZES), "inputs": ["normal", "denormal"]}
)
def denormals(case: Case) -> Timed:
    """The same arithmetic on normal and on denormal numbers."""
    return costs.compute_on(case)
