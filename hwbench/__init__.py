"""Benchmarks that check a kernel before they time it. `__all__` is the whole public interface."""

from hwbench.planning.protocol import Case, Timed, benchmark
from hwbench.store.frame import load
from hwbench.version import __version__

__all__ = ["Case", "Timed", "__version__", "benchmark", "load"]
