"""Find benchmarks: built-in modules, and those that installed packages announce."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import entry_points

ENTRY_POINT_GROUP = "hwbench.benchmarks"


def load_benchmarks(built_in: Iterable[str]) -> list[str]:
    """Import every module that registers benchmarks, and return the names of those that load."""
    modules = list(built_in)
    for module in modules:
        import_module(module)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            import_module(entry.module)
        except Exception as error:
            warnings.warn(f"left out the benchmarks in {entry.module}: {error!r}", stacklevel=2)
        else:
            modules.append(entry.module)
    return modules
