"""Numba kernels. Only `threads` is imported before the first step on a CPU."""
