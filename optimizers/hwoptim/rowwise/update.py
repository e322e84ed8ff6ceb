"""What a back end is asked to do to one table.

Arguments that mean nothing, or that would take a kernel outside its tensors, are refused here.

The function is given no step count. For stochastic rounding, a row's key is `step_key(key, row,
step)` with the bits of its new accumulator for `step`. Where the accumulator is too large to move,
`turn` and the entry's position are added, or the row would draw the same numbers for ever.
"""

import math
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from hwoptim import layout
from hwoptim.kernels import group_key
from hwoptim.stepping import checked_seed, require_choice

DEFAULT_PREFETCH = 16
Rounding = Literal["stochastic", "nearest"] | None
_INTEGERS = (torch.int32, torch.int64)
_COUNTERS = (torch.float64, torch.float32, *_INTEGERS)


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
    # From `group_key`. Without a key, a 16-bit row is rounded to nearest.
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
    """Raise IndexError for an index outside the table. On a GPU this waits for the device."""
    if len(indices):
        lowest, highest = torch.stack(indices.aminmax()).tolist()
        if lowest < 0 or highest >= rows:
            refuse_indices(indices, rows)


def assert_in_range(indices: Tensor, rows: int) -> None:
    """Check without a wait. A GPU that finds a bad index runs nothing queued behind this."""
    lowest, highest = indices.aminmax()
    is_valid = (lowest >= 0) & (highest.long() < rows)
    torch._assert_async(is_valid, "An index is outside the table")


def refuse_indices(indices: Tensor, rows: int) -> NoReturn:
    position = int(((indices < 0) | (indices.long() >= rows)).nonzero()[0])
    raise IndexError(
        f"Index {int(indices[position])}, at position {position}, is outside a table of {rows} "
        "rows. Nothing was changed."
    )


def non_negative(name: str, value: float | Tensor) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be one number, not {list(value.shape)}")
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not 0 <= number < math.inf:
        raise ValueError(f"Invalid {name} {number}: it must be finite, and 0 or more")
    return number


def prefetch_distance(value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"Invalid prefetch {value!r}: give a number of rows, or 0 for none")
    return operator.index(value)


def noise_key(weight_update: object, seed: object) -> int | None:
    require_choice("weight_update", weight_update, ("nearest", "stochastic", None))
    key = group_key(checked_seed(seed), 0)
    return None if weight_update == "nearest" else key


def accumulator_dtype(weight: Tensor) -> torch.dtype:
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def check_tensors(update: RowUpdate) -> None:
    weight = update.weight
    _require("weight", weight, weight, layout.DTYPES, ("rows", "width"))
    rows, width = weight.shape
    _require("state", update.state, weight, (accumulator_dtype(weight),), (rows,))
    count = rows
    if update.indices is not None:
        _require("indices", update.indices, weight, _INTEGERS, ("count",))
        count = len(update.indices)
    _require("grad", update.grad, weight, layout.DTYPES, (count, width))
    if update.counter is not None:
        _require("counter", update.counter, weight, _COUNTERS, (rows,))

    for name, written in (("weight", weight), ("state", update.state)):
        if _overlaps_itself(written):
            raise ValueError(f"Elements of {name} share memory, as after expand(): clone it")
    if share_memory(weight, update.state) and not _is_spare_column(update.state, weight):
        raise ValueError("state shares memory with weight: give it a tensor of its own")


def share_memory(tensor: Tensor, *others: Tensor) -> bool:
    """Whether its range of addresses meets that of another."""
    (start, stop), *spans = [
        layout.span(each) if in_memory(each) and each.numel() else (0, 0)
        for each in (tensor, *others)
    ]
    return any(start < other_stop and other_start < stop for other_start, other_stop in spans)


def in_memory(tensor: Tensor) -> bool:
    if tensor.dtype in _INTEGERS:
        return type(tensor) is Tensor and not tensor.is_meta
    return layout.has_address(tensor) and not tensor.is_meta


def _require(
    name: str,
    tensor: Tensor,
    weight: Tensor,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int | str, ...],
) -> None:
    """Raise unless the tensor is as described. A size that is given as a word may be any."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor. RowwiseAdagrad takes sparse gradients")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if tensor.shape != shape and (
        tensor.ndim != len(shape) or not all(isinstance(size, str) for size in shape)
    ):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device}, but weight is on {weight.device}")
    if in_memory(tensor) and layout.is_freed(tensor):
        raise ValueError(f"The storage of {name} has been freed: restore it first")


def _overlaps_itself(tensor: Tensor) -> bool:
    """For one or two dimensions: whether some steps along one equal some along the other."""
    if tensor.is_contiguous():
        return False
    steps = [(s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    if any(stride == 0 for stride, _ in steps):
        return True
    if len(steps) < 2:
        return False
    meeting = math.lcm(*(stride for stride, _ in steps))
    return all(meeting // stride < size for stride, size in steps)


def _is_spare_column(state: Tensor, weight: Tensor) -> bool:
    """Whether each accumulator lies in the gap between two rows, as in a packed table."""
    pitch = weight.stride(0) * weight.itemsize
    if pitch == 0 or pitch != state.stride(0) * state.itemsize:
        return False
    offset = (state.data_ptr() - weight.data_ptr()) % pitch
    return layout.extent(weight[0]) <= offset <= pitch - state.itemsize
