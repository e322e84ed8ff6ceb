"""Regressions that were accepted, in a file beside the runs of a history."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from cattrs import BaseValidationError, transform_error
from cattrs.preconf.json import make_converter

from hwbench.errors import HOW_TO_UPGRADE, InputError
from hwbench.store.files import refuse_git_leftovers, write_whole

FILE_NAME = "acknowledged.json"
_VERSION = 1
_MAX_MIB = 16

_converter = make_converter()


@dataclass(frozen=True)
class Acknowledgement:
    """Accepts a series' changes up to a time, so that a later one raises the alarm again."""

    id: str
    through: datetime
    reason: str = ""
    # For people who read the file.
    what: str = ""


def read_acknowledgements(folder: Path) -> list[Acknowledgement]:
    path = folder / FILE_NAME
    if not path.exists():
        return []
    if path.stat().st_size > _MAX_MIB << 20:
        raise InputError(f"{path}: over the limit of {_MAX_MIB} MiB. Delete its oldest entries")
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["version"] > _VERSION
        if not is_newer:
            entries = _converter.structure(document["acknowledged"], list[Acknowledgement])
            if all(entry.through.tzinfo for entry in entries):
                return entries
        cause = "a time lacks its zone, such as +00:00"
    except BaseValidationError as error:
        is_newer, cause = False, transform_error(error)[0]
    except (ValueError, RecursionError) as error:
        refuse_git_leftovers(path.read_bytes(), path)
        is_newer, cause = False, f"not valid JSON ({error})"
    except (KeyError, TypeError):
        is_newer, cause = False, "not a file of acknowledgements"
    if is_newer:
        raise InputError(f"{path}: is newer than this hwbench reads. {HOW_TO_UPGRADE}")
    raise InputError(f"{path}: {cause}. Mend it, or restore it from a copy")


def write_acknowledgements(folder: Path, entries: Sequence[Acknowledgement]) -> None:
    document = {"version": _VERSION, "acknowledged": _converter.unstructure(list(entries))}
    write_whole(folder / FILE_NAME, (json.dumps(document, indent=1) + "\n").encode())
