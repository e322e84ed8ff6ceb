"""Record one call in a CUDA graph, whose replay leaves out Python and the single launches."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from hwbench.errors import describe, is_out_of_memory

T = TypeVar("T")


class CaptureError(Exception):
    """The call cannot be captured. The attempt may have left CUDA's stream unusable."""


def captured(run: Callable[[], T], before: Callable[[], object]) -> Callable[[], T]:
    """The replay returns what the captured call did: its tensors are written again each time."""
    # Libraries set a stream up at their first call on it, which a capture forbids.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    before()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.synchronize()
    before()
    try:
        with warnings.catch_warnings():
            # An empty graph would be timed as very fast.
            warnings.filterwarnings("error", "The CUDA Graph is empty")
            with torch.cuda.graph(graph, stream=stream):
                result = run()
    except Exception as error:
        # Ending a failed capture raises too, and says less than what made it fail.
        cause = error.__context__ or error
        if is_out_of_memory(cause):
            raise cause from None
        raise CaptureError(f"it cannot be captured in a CUDA graph: {describe(cause)}") from error

    # The graph holds only addresses, so the call that owns its tensors has to stay alive.
    def replay(_owner: object = run) -> T:
        graph.replay()
        return result

    return replay
