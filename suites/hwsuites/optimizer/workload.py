"""A case's model, and the work that one step does on it."""

import itertools
from collections.abc import Callable, Mapping

import torch

from hwbench.planning.protocol import Case, RefinedTimed
from hwbench.store.schema import AxisValue
from hwsuites.floats import DTYPES
from hwsuites.optimizer.implementations import EXTRA_STATE, MOMENTS
from hwsuites.optimizer.model import Model
from hwsuites.optimizer.rules import RULES
from hwsuites.optimizer.shapes import Shape, shapes_of

# They end inside a vector, a tile and a chunk.
_AWKWARD_SHAPES: list[Shape] = [(1,), (7,), (65,), (33, 31), (4097,), (70_001,)]


def dtype_names(case: Case) -> tuple[str, str]:
    """Of the weights and of the state."""
    return case["dtype"], case["dtype" if case["state_dtype"] == "param" else "state_dtype"]


def shared_model(case: Case) -> Model:
    return case.shared("model", lambda: _model(case, shapes_of(case["shapes"])))


def awkward_model(case: Case) -> Model:
    return _model(case, _AWKWARD_SHAPES)


def _model(case: Case, shapes: list[Shape]) -> Model:
    dtype, state_dtype = (DTYPES[name] for name in dtype_names(case))
    moments = len(MOMENTS[case["optimizer"]])
    return Model(shapes, (dtype, state_dtype), case.device, case.seed, moments)


def state_size(optimizer: object, model: Model) -> dict[str, float]:
    """Nothing for an optimizer that keeps its state out of sight."""
    entries = [e for e in getattr(optimizer, "state", {}).values() if isinstance(e, dict)]
    values = [value for entry in entries for value in entry.values()]
    size = sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
    return {"state_bytes_per_param": size / model.size} if size >= model.size else {}


def timed_step(
    case: Case,
    *,
    run: Callable[[], object],
    check: Callable[[], Mapping[str, float]],
    give_gradients: Callable[[int], object],
    details: Mapping[str, AxisValue],
    weight_update: str = "nearest",
) -> RefinedTimed:
    model, turns = shared_model(case), itertools.cycle((1, 0))
    weight, state = (dtype.itemsize for dtype in model.dtypes)
    extra = EXTRA_STATE[weight_update].itemsize if weight_update in EXTRA_STATE else 0
    # The gradient is read, and all else is read and written.
    moved = 3 * weight + 2 * (len(model.moments) * state + extra)
    return RefinedTimed(
        run=run,
        check=check,
        before=lambda: give_gradients(next(turns)),
        bytes_moved=moved * model.size,
        flops=RULES[case["optimizer"]].flops_per_param * model.size,
        counts={"params": model.size},
        details=details,
    )
