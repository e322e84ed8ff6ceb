"""`hwbench import`."""

from collections.abc import Sequence
from pathlib import Path

from hwbench.cli.terminal import remark, say
from hwbench.errors import InputError
from hwbench.running.importing import import_runs
from hwbench.store.own_files import write_own
from hwbench.store.runfile import create_run_file, read_run, run_path
from hwbench.store.schema import Run

_PAGE = "published.html"


def import_files(files: Sequence[Path], out: Path, *, published: bool) -> bool:
    """Return whether all of them could be read. One that cannot does not stop the others."""
    if not (files or published):
        raise InputError(
            "name the JSON files of pytest-benchmark, nvbench or Google Benchmark, "
            "or give --published for NVIDIA's measurements of ten GPUs"
        )
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file: give a folder")
    whole = True
    for file in files:
        try:
            runs = import_runs(file)
        except (InputError, OSError) as error:
            remark(f"error: {error}", "red")
            whole = False
            continue
        if not _store(runs, out):
            remark(f"{file} has been imported before")
        for run in runs:
            say(f"Run file: {run_path(out, run.header)}")
    if published:
        _import_published(out)
    return whole


def _import_published(out: Path) -> None:
    """It ends as `hwbench run` does, with the folder's answer and its page."""
    from hwbench.analysis.latest import latest_by_device
    from hwbench.cli.answer import print_answer
    from hwbench.cli.report import dashboard_of, or_elsewhere
    from hwbench.store.folders import StoredRuns, command_to_finish
    from hwbench.store.newest import newest_of
    from hwsuites.published import published_runs

    runs = published_runs()
    if not _store(runs, out):
        remark("These measurements have been imported before")
    files, page = f"Run files: {len(runs)} in {out}", f"Page: {(out / _PAGE).resolve()}"
    devices = latest_by_device(newest_of(StoredRuns([out])))
    print_answer(devices, command_to_finish, [out], before=[files, page])
    say(files)
    with or_elsewhere("dashboard", out, _PAGE):
        say(f"Page: {write_own(out / _PAGE, dashboard_of([out])).resolve()}")


def _store(runs: Sequence[Run], out: Path) -> bool:
    """Return whether any of them is new."""
    new = [run for run in runs if not _is_whole(run_path(out, run.header))]
    for run in new:
        create_run_file(out, run.header, run.records.values())
    return bool(new)


def _is_whole(path: Path) -> bool:
    try:
        return not read_run(path).pending
    except InputError:
        return False
