"""Turn every figure into the content of a file."""

import io
import re
from collections.abc import Mapping, Sequence
from itertools import chain, count

import matplotlib
import pandas as pd

from hwdash.chart_figures import chart_figures
from hwdash.looks import Chart, with_looks
from hwdash.style import STYLE
from hwdash.time_figures import time_figures

# So that the same runs give the same files.
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_LONGEST_NAME = 90


def draw_figures(
    charts: Sequence[Chart],
    frames: Mapping[str, pd.DataFrame],
    format: str,
    dpi: int,
    *,
    briefly: bool = False,
) -> dict[str, bytes]:
    """Draw each figure, under a name of its own. `briefly` gives a benchmark's times one sheet."""
    files, taken = {}, set()
    times = (time_figures(kind, rows, briefly=briefly) for kind, rows in frames.items())
    with matplotlib.rc_context(STYLE):
        for wanted, figure in chain(chart_figures(with_looks(charts)), *times):
            stem = re.sub(r"^\W|[^\w.+-]+", "_", wanted, flags=re.ASCII)[:_LONGEST_NAME]
            names = chain([stem], (f"{stem}-{number}" for number in count(2)))
            name = next(name for name in names if name.casefold() not in taken)
            taken.add(name.casefold())
            file = io.BytesIO()
            figure.savefig(file, format=format, dpi=dpi, metadata=_UNDATED.get(format))
            files[name] = file.getvalue()
    return files
