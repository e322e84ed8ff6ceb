"""Benchmarks of the device itself."""
