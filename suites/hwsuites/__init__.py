"""What hwbench measures.

The modules in `MODULES` only declare benchmarks, and import torch inside their set-up functions,
so that listing, planning and refusing a mistake stay instant.
"""

from pathlib import Path

MODULES = ("hwsuites.hardware.bandwidth", "hwsuites.optimizer.benchmark")
PRESETS = Path(__file__).parent / "presets"
