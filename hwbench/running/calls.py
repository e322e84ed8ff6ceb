"""See which of a user's functions a call runs, to tell whether a control shares any."""

import sys
from collections.abc import Callable, Hashable
from types import FrameType

# A run records the versions of these, and a control vouches for nothing across an upgrade.
_LIBRARIES = {*sys.stdlib_module_names, "hwbench", "torch", "numpy", "numba", "llvmlite", "triton"}


def functions_run_by(run: Callable[[], object]) -> set[Hashable]:
    """Those in Python, and the entry points of extensions, on this thread."""
    seen = set[Hashable]()

    def note(frame: FrameType, event: str, function: object) -> None:
        own: object
        if event == "call":
            module, own = frame.f_globals.get("__name__"), frame.f_code
        elif event == "c_call":
            module, own = getattr(function, "__module__", None), function
        else:
            return
        if module and str(module).partition(".")[0] not in _LIBRARIES:
            seen.add(own)

    usual = sys.getprofile()
    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(usual)
    return seen
