"""What a back end is asked to do to one table."""

from collections.abc import Callable
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

DEFAULT_PREFETCH = 16
Rounding = Literal["stochastic", "nearest"] | None


class RowUpdate(NamedTuple):
    """Tensors whose shapes, dtypes and devices have been checked. The indices' values have not."""

    weight: Tensor
    state: Tensor
    # None stands for every row, in order.
    indices: Tensor | None
    grad: Tensor
    lr: float
    eps: float
    weight_decay: float
    prefetch: int
    sums_duplicates: bool
    counter: Tensor | None = None
    counter_halflife: float = 0.0
    # Whether a bad index must be an IndexError even where that takes a wait for the device.
    check_indices: bool = True
    # Of `hwoptim.noise`. Without a key, a 16-bit row is rounded to nearest.
    noise_key: int | None = None
    turn: int = 0

    @property
    def is_stochastic(self) -> bool:
        return self.noise_key is not None and self.weight.itemsize < 4


class Prepared(NamedTuple):
    """An update that has changed nothing yet, and that no longer can be refused."""

    backend: str
    apply: Callable[[], None]


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def require_in_range(indices: Tensor, rows: int) -> None:
    """On a GPU this waits for the device."""
    if len(indices):
        lowest, highest = torch.stack(indices.aminmax()).tolist()
        if lowest < 0 or highest >= rows:
            refuse_indices(indices, rows)


def assert_in_range(indices: Tensor, rows: int) -> None:
    """Without a wait. A GPU that finds a bad index runs nothing that was queued behind this."""
    lowest, highest = indices.aminmax()
    is_valid = (lowest >= 0) & (highest.long() < rows)
    torch._assert_async(is_valid, "An index is outside the table")


def refuse_indices(indices: Tensor, rows: int) -> NoReturn:
    position = int(((indices < 0) | (indices.long() >= rows)).nonzero()[0])
    raise IndexError(
        f"Index {int(indices[position])}, at position {position}, is outside a table of {rows} "
        "rows. Nothing was changed."
    )
