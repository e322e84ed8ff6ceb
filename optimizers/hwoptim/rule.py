"""What an optimizer hands to a back end: the name of its rule, and the tensors to apply it to.

A rule is a module of that name in each of `cpu`, `cuda` and `plain`. It turns a gradient and the
moments into new moments and a direction; the weight becomes `w * decay - step_size * direction`.
Loading, unscaling, rounding and storing are the back end's, and the same for every rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from hwoptim.settings import Scalar

# A launch sees its tensors as a table with one column per parameter. The rows are the streams
# (the parameter, its gradient, each moment, any companion), and then the step count.
PARAM, GRAD, MOMENTS, STEP = 0, 1, 2, -1
AddressTable = NDArray[np.int64]

# The weight updates that keep a tensor beside a 16-bit weight, and its key in the state.
# Anything may write to a weight between steps, and not every write bumps its version. So each step
# drops the companion of an element whose weight it no longer rounds to.
COMPANIONS = {"kahan": "compensation", "master": "master_param"}
# Rounding can lift a remainder to exactly half a unit, where the sum may round either way. This
# share of it stays on the weight's side, and this share of the next larger 16-bit value does not.
JUST_UNDER = 1 - 2.0**-11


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

    def streams(self, index: int) -> list[torch.Tensor]:
        """A prepared parameter's column, without the companion that a wide weight lacks."""
        return [tensor for tensor in self.column(index) if tensor is not None]


class Kind(NamedTuple):
    """What a plan depends on, apart from the tensors."""

    rule: str
    weight_update: str
    unscale: bool
    fuse: bool
    offload: bool


@dataclass(frozen=True)
class Variant:
    """Everything that a compiled kernel is specialised on."""

    rule: str
    dtypes: tuple[str, ...]
    unscale: bool
    weight_update: str = "nearest"

    @property
    def moments(self) -> int:
        return len(self.dtypes) - MOMENTS - (self.weight_update in COMPANIONS)

    @property
    def precision(self) -> str:
        return "float64" if "float64" in self.dtypes else "float32"

    @property
    def itemsizes(self) -> list[int]:
        return [getattr(torch, dtype).itemsize for dtype in self.dtypes]


class Kernel(Protocol):
    """A compiled rule, bound to the sizes and the positions of the tensors in one launch."""

    description: str

    def can_be_captured(self) -> bool:
        """Whether a CUDA graph could record the next step."""

    def grad_squares(self, addresses: AddressTable, grad_scale: Scalar) -> Scalar:
        """The sum of the unscaled gradients' squares, the same at any thread count."""

    def launch(self, addresses: AddressTable, settings: Sequence[Scalar]) -> None:
        """Update every tensor and advance its step count, unless `found_inf` is set."""
