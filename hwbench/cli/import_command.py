"""`hwbench import`."""

from collections.abc import Sequence
from pathlib import Path

from hwbench.cli.terminal import remark, say
from hwbench.errors import InputError
from hwbench.running.importing import import_run
from hwbench.store.runfile import SUFFIX, create_run_file, read_run


def import_files(files: Sequence[Path], out: Path) -> bool:
    """Return whether all of them could be read. One that cannot does not stop the others."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file: give a folder")
    whole = True
    for file in files:
        try:
            run = import_run(file)
        except (InputError, OSError) as error:
            remark(f"error: {error}", "red")
            whole = False
            continue
        path = out / f"{run.header.run_id}{SUFFIX}"
        if _is_whole(path):
            remark(f"{file} has been imported before")
        else:
            create_run_file(out, run.header, run.records.values())
        say(f"Run file: {path}")
    return whole


def _is_whole(path: Path) -> bool:
    try:
        return not read_run(path).pending
    except InputError:
        return False
