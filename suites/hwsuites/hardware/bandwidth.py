"""The memory bandwidth that a device really delivers: the ceiling for memory-bound kernels."""

from hwbench.planning.protocol import Case, Timed, benchmark


@benchmark(axes={"impl": ["copy", "triad", "inplace", "inplace-prefetch"]})
def bandwidth(case: Case) -> Timed:
    """Streaming over buffers far larger than the cache."""
    from hwsuites.hardware.streams import Streams

    streams = case.shared("streams", lambda: Streams(case.device))
    return streams.probe(case["impl"])
