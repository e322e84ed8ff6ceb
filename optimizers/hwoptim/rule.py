"""What an optimizer hands to a back end: its update rule, and the tensors to apply it to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Scalar = float | torch.Tensor

# A launch sees its tensors as a table with one column per parameter. The rows are the streams
# (the parameter, its gradient, each state tensor), and then the step count.
PARAM, GRAD, STEP = 0, 1, -1
AddressTable = NDArray[np.int64]

# Every rule's settings begin with these two, which come from GradScaler.
FOUND_INF, GRAD_SCALE = 0, 1


class GroupTensors(NamedTuple):
    """All that a step of one parameter group touches."""

    params: list[torch.Tensor]
    state: dict[torch.Tensor, Any]
    # Of the state streams, and then of the step count.
    keys: list[str]
    # Creates a parameter's missing state, and raises if its tensors do not fit together.
    prepare: Callable[[torch.Tensor], None]

    def column(self, index: int) -> list[Any]:
        """None stands for a gradient or state that does not exist."""
        param = self.params[index]
        return [param, param.grad, *map(self.state.get(param, {}).get, self.keys)]


@dataclass(frozen=True)
class Rule:
    """An update rule. Its kernels are the modules `cpu.<name>` and `cuda.<name>`."""

    name: str
    apply_plain: Callable[[Sequence[torch.Tensor], Any, bool], None]


@dataclass(frozen=True)
class Variant:
    """Everything that a compiled kernel is specialised on."""

    rule: str
    dtypes: tuple[str, ...]
    unscale: bool

    @property
    def precision(self) -> str:
        return "float64" if "float64" in self.dtypes else "float32"

    @property
    def itemsizes(self) -> list[int]:
        return [getattr(torch, dtype).itemsize for dtype in self.dtypes]


class Kernel(Protocol):
    """A compiled rule, bound to the sizes of the tensors in one launch."""

    description: str

    def launch(self, addresses: AddressTable, settings: Sequence[Scalar]) -> None:
        """Update every tensor and advance its step count, unless `FOUND_INF` is set."""
