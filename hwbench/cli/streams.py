"""Make standard output and error outlast their readers, so that `| head` costs only the text."""

import io
import os
import sys
from typing import Any

from hwbench.store.files import naming


class _Outlet(io.FileIO):
    """Drops whatever it is given after a first failure."""

    def __init__(self, descriptor: int, title: str, harmless: type[OSError]) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._title, self._harmless, self._has_failed = title, harmless, False

    def write(self, data: Any) -> int:
        if not self._has_failed:
            try:
                with naming(self._title):
                    return super().write(data)
            except OSError as error:
                self._has_failed = True
                if not isinstance(error, self._harmless):
                    raise
        return len(data)


def guard_streams() -> None:
    """Replace each stream that is no terminal. Results that a disk cannot hold stay an error."""
    for name, title, harmless in (
        ("stdout", "standard output", ConnectionError),
        ("stderr", "standard error", OSError),
    ):
        stream = getattr(sys, name)
        if stream is None:
            # It was closed from the start, so this takes its number, for the workers too.
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_WRONLY), True)
            setattr(sys, name, os.fdopen(descriptor, "w", errors="replace"))
        elif stream is getattr(sys, f"__{name}__") and not stream.isatty():
            buffer = io.BufferedWriter(_Outlet(stream.fileno(), title, harmless))
            own = io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)
            setattr(sys, name, own)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
