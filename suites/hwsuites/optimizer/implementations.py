"""What the benchmark needs to know of an implementation, without importing torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hwbench.planning.protocol import Case

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from hwsuites.optimizer.model import Model

# For each value of the `optimizer` axis, its state tensors. `rules.py` has its arithmetic.
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "lion": ("exp_avg",)}


class ExtraState(NamedTuple):
    key: str
    itemsize: int


# What a way of updating 16-bit weights keeps for each of them.
EXTRA_STATE = {"kahan": ExtraState("compensation", 2), "master": ExtraState("master_param", 4)}


@dataclass(frozen=True)
class Job:
    """Asks for an optimizer in mid-training, whose moments are the model's own buffers."""

    optimizer: str
    model: "Model"
    options: dict[str, Any]
    steps_taken: int
    capturable: bool = False

    def resume(self, optimizer: "Optimizer", **makers: Callable[[Any], object]) -> None:
        """Give each parameter its moments, and whatever else `makers` make from it."""
        for param, *moments in zip(self.model.params, *self.model.moments, strict=True):
            state: dict[str, object] = {key: make(param) for key, make in makers.items()}
            optimizer.state[param] = state | dict(
                zip(MOMENTS[self.optimizer], moments, strict=True)
            )


@dataclass(frozen=True)
class Stepper:
    optimizer: "Optimizer"
    step: Callable[[], object]
    # Names the code that ran. It is asked after a step.
    backend: Callable[[], str]


@dataclass(frozen=True)
class Implementation:
    # Gives a stepper for each setting that can be the best. The fastest is checked and timed.
    build: Callable[[Job], list[Stepper]]
    optimizers: Sequence[str] = tuple(MOMENTS)
    peer: bool = True
    # Raises if the machine lacks something, or if the device will not do.
    require: Callable[[Case], object] = lambda case: None
    # Whether its step can be recorded in a CUDA graph, step count and all.
    capturable: bool = False
    # The pairs of the weights' dtype and the state's that it has. None stands for all.
    dtypes: Sequence[tuple[str, str]] | None = None
    # Whether it computes in at least fp32 and rounds once.
    widens: bool = False
    weight_update: str = "nearest"
    # Where its documented rule is not the optimizer's usual one, the rule's name.
    rules: Mapping[str, str] = field(default_factory=dict)
    # From the tensors' sizes, the most elements that a step allocates.
    temporary: Callable[[Sequence[int]], int] = lambda sizes: 0
