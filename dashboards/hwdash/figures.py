"""Draw every figure that has data."""

import io
from collections.abc import Iterator, Mapping

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hwdash import gemm_figure, hardware_figures
from hwdash.hardware_figures import devices_side_by_side
from hwdash.optimizer_figures import optimizer_figures
from hwdash.style import STYLE
from hwdash.time_figures import time_figures
from hwdash.training_figures import training_figures

# So that the same runs give the same files.
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
# The figure's name, the frame that it shows, and what draws it.
_SINGLE_FIGURES = (
    ("bandwidth", "working_sets", hardware_figures.bandwidth_by_size),
    ("roofline", "roofline", hardware_figures.roofline),
    ("precisions", "precisions", hardware_figures.precision_ratios),
    ("sustained", "paces", hardware_figures.pace_under_load),
    ("gemm", "gemm", gemm_figure.speed_against_error),
    ("generations", "generations", gemm_figure.error_by_generation),
)


def draw_figures(
    frames: Mapping[str, pd.DataFrame], format: str, dpi: int, *, briefly: bool = False
) -> dict[str, bytes]:
    """The content of each figure's file, by its name. `briefly` gives a benchmark one page."""
    files = {}
    with matplotlib.rc_context(STYLE):
        for name, figure in _figures(frames, briefly):
            file = io.BytesIO()
            figure.savefig(file, format=format, dpi=dpi, metadata=_UNDATED.get(format))
            files[name] = file.getvalue()
    return files


def _figures(frames: Mapping[str, pd.DataFrame], briefly: bool) -> Iterator[tuple[str, Figure]]:
    if "ceilings" in frames and frames["ceilings"]["device"].nunique() > 1:
        yield "devices", devices_side_by_side(frames["ceilings"])
    if "steps" in frames:
        yield from optimizer_figures(frames["steps"])
    for name, frame, draw in _SINGLE_FIGURES:
        if frame in frames:
            yield name, draw(frames[frame])
    if "training" in frames:
        yield from training_figures(frames["training"])
    for kind in ("time", "change"):
        if kind in frames:
            yield from time_figures(kind, frames[kind], briefly=briefly)
