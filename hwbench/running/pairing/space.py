"""Name a full temporary folder, whose errors would otherwise be blamed on the user's code."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hwbench.errors import InputError
from hwbench.running.pairing.copies import BuildError
from hwbench.store.files import tells_of_a_full_disk

_FULL_BELOW_BYTES = 1 << 20


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _FULL_BELOW_BYTES


@contextmanager
def blaming_if_full(scratch: Path) -> Iterator[None]:
    """For work that writes only there. git and compilers do not always say why they failed."""
    try:
        yield
    except (InputError, OSError) as error:
        output = error.output if isinstance(error, BuildError) else ""
        if tells_of_a_full_disk(f"{error} {error.__context__} {output}") or is_full(scratch):
            raise no_room_in(scratch) from None
        raise


def no_room_in(scratch: Path) -> InputError:
    return InputError(
        f"the temporary folder {scratch.parent} is full, and has to hold a copy of each version "
        "with what it builds. Free some space there, or set TMPDIR to another folder"
    )
