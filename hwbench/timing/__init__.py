"""Clocks, cache flushes, interleaved sampling and statistics."""
