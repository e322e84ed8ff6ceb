"""The numbers behind the figures: for each, a frame that holds every device."""

import math
from collections.abc import Sequence

import pandas as pd

from hwbench.results.report import all_reports
from hwbench.results.result import DeviceResults

Frames = dict[str, pd.DataFrame]


def figure_frames(devices: Sequence[DeviceResults]) -> Frames:
    """A frame with no rows is left out. A number that is missing or not finite is NaN.

    `results` has the ids of the results that a row comes from, and `position` is its device's.
    """
    frames = {}
    labelled = [({"device": d.name, "position": index}, d) for index, d in enumerate(devices)]
    for name, rows_of in (pair for report in all_reports() for pair in report.frames.items()):
        if rows := [named | row for named, device in labelled for row in rows_of(device)]:
            frames[name] = pd.DataFrame(rows).replace([math.inf, -math.inf], math.nan)
    return frames
