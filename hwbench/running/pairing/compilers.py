"""Importing this starts the compilers that the built-in benchmarks use, which takes seconds.

Only the fork server does so. A user's module may want to configure them first, so a suite of the
user's own benchmarks goes without.
"""

# The first optimizer that a process makes imports this.
import torch._dynamo  # noqa: F401
from numba.core.registry import cpu_target

cpu_target.target_context.refresh()
