"""Look up the stack, for what torch's own code knows and does not pass on."""

import inspect
from collections.abc import Iterator
from types import FrameType


def frames_in(*modules: str) -> Iterator[FrameType]:
    """The calls under way in these modules, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in modules:
            yield frame
