"""The GEMM benchmark's declaration."""

from hwbench.planning.protocol import Case, Timed, Untimed, benchmark, in_a_graph
from hwbench.planning.refinements import refined
from hwbench.store.schema import Axes
from hwbench.topics.gemm import METRICS
from hwsuites import DTYPES_IF_OMITTED, ITEMSIZES
from hwsuites.gemm.shapes import SHAPES, parse_shape, shape_named

# For each mode, the dtypes that torch has it for, and those that it is emulated for.
_MODES = {
    "strict": (("fp64", "fp32", "fp16", "bf16"), ("fp16", "bf16")),
    "tf32": (("fp32",), ("fp32",)),
    "reduced": (("fp16", "bf16"), ("fp16", "bf16")),
    "no-split-k": (("fp16", "bf16"), ()),
    "16-bit-accumulation": (("fp16",), ("fp16", "bf16")),
}
# A group holds fp32 masters and operands of every dtype. A check adds crafted ones, and results.
_GROUP_BYTES_PER_ELEMENT = 4 + sum(ITEMSIZES.values())
_CHECK_COPIES = 3


def _valid(axes: Axes) -> bool:
    has_mode = axes["dtype"] in _MODES[str(axes["mode"])][axes["impl"] == "emulated"]
    if axes["impl"] == "emulated" and in_a_graph(axes):
        return False
    return has_mode and (axes["op"] == "bmm") == bool(shape_named(str(axes["shapes"])).batch)


def _memory(case: Case) -> int:
    shape = shape_named(case["shapes"])
    elements = (shape.corner if case["impl"] == "emulated" else shape).elements
    return elements * (_GROUP_BYTES_PER_ELEMENT + _CHECK_COPIES * ITEMSIZES[case["dtype"]])


def _call_seconds(case: Case) -> float:
    from hwsuites.gemm.pilot import predicted_seconds

    if case["impl"] == "emulated":
        return 0.0
    return predicted_seconds(case["op"], shape_named(case["shapes"]), case["dtype"], case.device)


def _trial(case: Case) -> None:
    from hwbench.accelerators import accelerator_of

    if case["impl"] != "emulated":
        accelerator_of(case.device).set_gemm_mode(case["mode"])


@refined(
    trial=_trial,
    compared=("dtype", "mode", "impl"),
    if_omitted={"dtype": DTYPES_IF_OMITTED},
    ratios={"speedup": {"dtype": "fp32", "mode": "strict"}, "mode_speedup": {"mode": "strict"}},
    valid=_valid,
    graphs=True,
    call_seconds=_call_seconds,
    parsers={"shapes": parse_shape},
    ceilings=["bandwidth", "peak_gemm"],
)
@benchmark(
    axes={
        "op": ["mm", "addmm", "linear", "bmm"],
        "shapes": list(SHAPES),
        "impl": ["torch", "emulated"],
        "dtype": list(ITEMSIZES),
        "mode": list(_MODES),
    },
    metrics=METRICS,
    memory=_memory,
)
def gemm(case: Case) -> Timed | Untimed:
    """One matrix product: its speed, its error, and how its sums were really formed."""
    from hwsuites.gemm.cases import emulated_product, real_product

    return (emulated_product if case["impl"] == "emulated" else real_product)(case)
