"""Write the page and the plots."""

import shlex
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hwbench.analysis.charts import Drawing, charts_of
from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.page import page_content, table_content
from hwbench.analysis.times import time_charts
from hwbench.cli.answer import with_its_files
from hwbench.cli.repeating import repeater_of
from hwbench.collecting import without_collections
from hwbench.errors import InputError, choose
from hwbench.hardware.host import usable_threads
from hwbench.processes import MOST_PROCESSES, Processes, shared_among
from hwbench.results.result import DeviceResults
from hwbench.store.files import sealed, write_own, write_whole
from hwbench.store.folders import LONG_BYTES, NewestRuns, StoredRuns, newest_of, size_of
from hwbench.store.schema import Run
from hwsuites.gpus import published
from hwsuites.gpus.vendors import memory_of, vendors_table

if TYPE_CHECKING:
    from hwbench.cli.estimate_command import Question
    from hwbench.tracking.comparison import Comparison

_PLOT_FORMATS = ("png", "svg", "pdf")
_SCREEN_DPI, _PRINT_DPI = 150, 300
# Fewer would not repay its start.
_FIGURES_PER_PROCESS = 3
# Less would not repay a process's start.
_READ_TWICE_BYTES = 4 << 20
# Waits for the history, if the page has one.
_History = Callable[[], Mapping[str, Any] | None]


class _NoLibraryError(InputError):
    pass


@contextmanager
def _drawing(what: str) -> Iterator[None]:
    """Name a missing library. Only code in here imports one, so all else works without them."""
    try:
        yield
    except ImportError as error:
        library = (error.name or "a library").partition(".")[0]
        raise _NoLibraryError(
            f"cannot draw {what} without {library} ({error}): pip install {library}"
        ) from None


def write_dashboard(paths: Sequence[Path], page: Path, question: "Question | None" = None) -> None:
    """Write the page to a file that the user has named, in place of whatever is there."""
    write_whole(page, sealed(dashboard_of(paths, question)))


def write_estimate(estimate: Mapping[str, Any], page: Path) -> None:
    write_whole(page, sealed(_page([], estimate=estimate)))


@without_collections()
def dashboard_of(paths: Sequence[Path], question: "Question | None" = None) -> bytes:
    with _with_their_history(paths) as (runs, history):
        devices, estimate = latest_by_device(runs), None
        if question:
            from hwbench.cli.estimate_command import estimate_for_the_page

            estimate = estimate_for_the_page(question, devices)
        return _page(devices, history, estimate)


@contextmanager
def _with_their_history(paths: Sequence[Path]) -> Iterator[tuple[list[Run], _History]]:
    """Give the runs to show. A second process judges their history meanwhile, where that pays."""
    size = size_of(StoredRuns(paths).files())
    if not find_spec("ruptures"):
        warnings.warn("the page has no history, which needs: pip install ruptures", stacklevel=1)
        yield newest_of(StoredRuns(paths)), lambda: None
    elif _READ_TWICE_BYTES <= size < LONG_BYTES and usable_threads(2) > 1:
        with Processes(2) as pool:
            judging = pool.threads.submit(pool.call, _only_the_history, paths)
            yield newest_of(StoredRuns(paths)), judging.result
    else:
        history, runs = _history_of(paths)
        yield runs, lambda: history


def _history_of(paths: Sequence[Path], *, warns: bool = True) -> tuple[dict[str, Any], list[Run]]:
    # These are slow to import, and `hwbench run` has no use for them.
    from hwbench.analysis.timelines import timelines
    from hwbench.tracking.history import histories, read_acknowledgements
    from hwbench.tracking.reading import read_history

    folders = dict.fromkeys(path if path.is_dir() else path.parent for path in paths)
    acknowledged = [entry for folder in folders for entry in read_acknowledgements(folder)]
    gathered, newest, stored = read_history(paths, usable_threads(MOST_PROCESSES), warns=warns)
    return timelines(histories(gathered, acknowledged=acknowledged), stored, folders), list(newest)


def _only_the_history(paths: Sequence[Path]) -> dict[str, Any]:
    # The first process reads the same files, and gives their warnings.
    return _history_of(paths, warns=False)[0]


def write_plots(
    paths: Sequence[Path], folder: Path, format: str, threshold: float | None = None
) -> list[Path]:
    """Write each figure that has data. `threshold` is that of `compare`."""
    format = choose(format, _PLOT_FORMATS, "format")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file: name a folder")
    charts = _charts_at(paths, threshold)
    if written := _write_plots(charts, folder, "", format, _PRINT_DPI):
        return written
    raise InputError(
        "these runs have nothing to plot: that needs a timed case of your own, or a finished one "
        "of hwbench's optimizer, hardware, GEMM or convergence suite. `hwbench dashboard` shows "
        "any result"
    )


@without_collections()
def _charts_at(paths: Sequence[Path], threshold: float | None) -> list[Drawing]:
    from hwbench.analysis.before_and_after import change_charts, comparisons_in

    newest = NewestRuns()
    paired = [run for run in newest.watching(StoredRuns(paths)) if run.header.pair]
    devices = latest_by_device(newest.runs)
    compared = comparisons_in(paths, paired, threshold)
    drawn = {run.header.run_id for sides in compared for run in (*sides.base, *sides.new)}
    return [*charts_of(devices, "plot"), *time_charts(devices, drawn), *change_charts(compared)]


def write_comparison_plots(
    base: Run, new: Run, comparison: "Comparison", beside: Path
) -> list[Path]:
    """Write a PNG of before and after for each timed benchmark, beside a run file."""
    from hwbench.analysis.before_and_after import Compared, change_charts

    charts = change_charts([Compared([base], [new], comparison.changes)], briefly=True)
    with or_elsewhere("plot", beside.parent, "plots"):
        return _write_plots([*charts], beside.parent, f"{beside.stem}-")
    return []


def write_report(runs: Sequence[Run], run_file: Path) -> Iterator[tuple[str, Path]]:
    """Write the plots, and the page without a history, beside a run file. Say what is where."""
    devices, page = latest_by_device(runs), run_file.with_suffix(".html")
    with or_elsewhere("plot", run_file.parent, "plots"):
        every = [*charts_of(devices, "plot"), *time_charts(devices, briefly=True)]
        plots = _write_plots(every, run_file.parent, f"{run_file.stem}-")
        yield from (("Plot", path) for path in plots)
    with or_elsewhere("dashboard", run_file.parent, "page.html"):
        yield "Page", write_own(page, _page(devices)).resolve()


@contextmanager
def or_elsewhere(command: str, folder: Path, out: str) -> Iterator[None]:
    try:
        yield
    except _NoLibraryError as error:
        later = shlex.join(["hwbench", command, str(folder), "--out", out])
        warnings.warn(f"{error}. Then, here or on another machine: {later}", stacklevel=1)


def _page(
    devices: list[DeviceResults],
    history: _History = lambda: None,
    estimate: Mapping[str, Any] | None = None,
) -> bytes:
    with _drawing("the page"):
        from hwdash.page import render_page

    charts, cards = charts_of(devices, "page"), published.rankings(devices)
    content = page_content(devices, charts, cards, repeater_of, with_its_files) | {
        "estimate": estimate,
        "memories": list(map(memory_of, devices)),
        "catalogue": table_content(vendors_table()),
    }
    return render_page(content, history).encode(errors="replace")


def _write_plots(
    charts: list[Drawing], folder: Path, prefix: str, format: str = "png", dpi: int = _SCREEN_DPI
) -> list[Path]:
    with _drawing("the plots"):
        from hwdash.chart_figures import draw_figures

    def each(draw: Callable[[object], bytes], figures: Sequence[object]) -> list[bytes]:
        wanted = min(len(figures) // _FIGURES_PER_PROCESS, MOST_PROCESSES)
        return shared_among(usable_threads(wanted), draw, figures)

    written = []
    for name, content in draw_figures(charts, format, dpi, each).items():
        folder.mkdir(parents=True, exist_ok=True)
        written.append(write_own(folder / f"{prefix}{name}.{format}", content))
    return written
