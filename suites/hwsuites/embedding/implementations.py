"""The values of the benchmark's `impl` axis, and what planning knows of each without torch."""

from collections.abc import Mapping

from hwbench.store.schema import AxisValue

OURS = ("hwoptim", "hwoptim-in-order")
PEERS = ("fbgemm", "fbgemm-loop", "torch-sparse")
PROBES = ("random-rows", "sorted-rows")
# The memory that one takes beside the table and its gradient, in tables. FBGEMM has a table of its
# own and a forward result while it is set up. torch has an accumulator per element and temporaries.
MORE_TABLES = {"fbgemm": 2, "fbgemm-loop": 2, "torch-sparse": 6}


def fbgemm_generates_code(axes: Mapping[str, AxisValue]) -> bool:
    """Its generated code is for fp32, and ignores weight decay. Other cases take its plain loop."""
    return axes["dtype"] == "fp32" and axes["decay"] == "off"
