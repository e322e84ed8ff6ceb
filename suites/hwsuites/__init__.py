"""What hwbench measures.

The modules in `MODULES` only declare benchmarks, and import torch inside their set-up functions,
so that listing, planning and refusing a mistake stay instant.
"""

from pathlib import Path

from hwoptim.formats import FORMATS

MODULES = (
    "hwsuites.hardware.benchmarks",
    "hwsuites.optimizer.benchmark",
    "hwsuites.embedding.benchmark",
    "hwsuites.gemm.benchmark",
    "hwsuites.convergence.benchmarks",
    "hwsuites.studies.benchmarks",
)
PRESETS = Path(__file__).parent / "presets"
# The presets that answer one question of research, and give no advice.
STUDIES = ("bias-correction", "fp16-nan", "newton-schulz", "tensor-cores")
ITEMSIZES = {name: each.itemsize for name, each in FORMATS.items()}
# What a `dtype` axis that a suite file leaves out stands for. A new format must not join it.
DTYPES_IF_OMITTED = ("fp64", "fp32", "fp16", "bf16")
