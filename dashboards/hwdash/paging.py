"""Spread a figure that would outgrow a sheet of paper over several."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure


class Paging(NamedTuple):
    # The columns whose equal values stay on one page.
    together: list[str]
    # The column that has a value for each row of the figure.
    row: str
    most_rows: int

    def figures(
        self, name: str, data: pd.DataFrame, draw: Callable[[pd.DataFrame], Figure]
    ) -> Iterator[tuple[str, Figure]]:
        """The first page has the plain name, and the others a number after it."""
        pages: list[list[pd.DataFrame]] = []
        room = 0
        for _, block in data.groupby(self.together, sort=False):
            rows = block[self.row].nunique()
            if rows > room:
                pages.append([])
                room = self.most_rows
            pages[-1].append(block)
            room -= rows
        for number, blocks in enumerate(pages, 1):
            yield (f"{name}-{number}" if number > 1 else name), draw(pd.concat(blocks).sort_index())
