"""Set up a case's model and one of the listed implementations, for checking and timing."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from hwbench.planning.protocol import Case, RefinedTimed, Timed, in_a_graph
from hwbench.store.schema import AxisValue
from hwbench.timing.clocks import least_seconds
from hwoptim.formats import INT8
from hwoptim.rules import RULES
from hwsuites.floats import DTYPES
from hwsuites.optimizer.builders import Request, Stepper
from hwsuites.optimizer.checks import check_resumed_step
from hwsuites.optimizer.implementations import IMPLEMENTATIONS
from hwsuites.optimizer.model import CODED_DISTRIBUTION, DISTRIBUTION, Model, state_bytes
from hwsuites.optimizer.shapes import IDLE_TENSORS, Shape, matrices_of, shapes_of
from hwsuites.rule_settings import STEPPING, timed_slots

# They end inside a vector, a tile and a chunk.
_AWKWARD_SHAPES: list[Shape] = [(1,), (7,), (65,), (33, 31), (4097,), (70_001,)]
# Too small for 8-bit state; ending inside a block; and in whole blocks, which torchao needs.
_AWKWARD_CODED_SHAPES: list[Shape] = [(65,), (70_001,), (33, 256)]
_STEPS_TAKEN = 1000
_TRIAL_ROUNDS = 3


def dtype_names(case: Case) -> tuple[str, str]:
    """Of the weights and of the state."""
    return case["dtype"], case["dtype" if case["state_dtype"] == "param" else "state_dtype"]


def shared_model(case: Case) -> Model:
    shapes = (matrices_of if case["optimizer"] == "muon" else shapes_of)(case["shapes"])
    return case.shared("model", lambda: _model(case, shapes))


def awkward_model(case: Case) -> Model:
    is_coded = case["state_dtype"] == INT8.name
    return _model(case, _AWKWARD_CODED_SHAPES if is_coded else _AWKWARD_SHAPES)


def in_fp32(case: Case) -> Case:
    """It shares nothing with the others of its group."""
    return Case({**case.axes, "dtype": "fp32", "state_dtype": "param"}, case.device, case.seed)


def _model(case: Case, shapes: list[Shape]) -> Model:
    dtype, state_dtype = ((DTYPES | {INT8.name: torch.int8})[name] for name in dtype_names(case))
    keys = timed_slots(case["optimizer"])
    roles = [slot.role for slot in RULES[case["optimizer"]].slots if slot.key in keys]
    return Model(shapes, (dtype, state_dtype), case.device, case.seed, roles)


def idle_sets(case: Case) -> Iterator[set[int]]:
    """The parameters without a gradient, step by step. Every implementation gets the same ones."""
    draws, positions = random.Random(case.seed), range(len(shapes_of(case["shapes"])))
    while True:
        yield set(draws.sample(positions, IDLE_TENSORS.get(case["shapes"], 0)))


def state_size(optimizer: object, model: Model) -> dict[str, float]:
    """Nothing for an optimizer that keeps its state out of sight."""
    size = state_bytes(optimizer)
    return {"state_bytes_per_param": size / model.size} if size >= model.size else {}


def timed_step(
    case: Case,
    model: Model,
    *,
    run: Callable[[], object],
    check: Callable[[], Mapping[str, float]],
    give_gradients: Callable[[int], object],
    details: Mapping[str, AxisValue],
    low_bits_itemsize: int = 0,
    coded_bytes: int = 0,
) -> RefinedTimed:
    """`coded_bytes` is the size of all of the state, where the model holds none of it."""
    turns, idle = itertools.cycle((1, 0)), idle_sets(case)

    def before() -> None:
        give_gradients(next(turns))
        model.withhold_gradients(next(idle))

    weight, state = (dtype.itemsize for dtype in model.dtypes)
    # The gradient is read, and all else is read and written.
    kept = coded_bytes / model.size or len(model.slots) * state + low_bits_itemsize
    moved = 3 * weight + 2 * kept
    # Where some tensors are idle, all have one size.
    stepped = model.size - IDLE_TENSORS.get(case["shapes"], 0) * model.params[0].numel()
    stepping = STEPPING.get(case["optimizer"])
    return RefinedTimed(
        run=run,
        check=check,
        before=before,
        bytes_moved=round(moved * stepped),
        flops=stepping.flops_per_param * stepped if stepping else 0,
        counts={"params": stepped},
        details=details,
    )


def require_support(case: Case) -> None:
    impl = IMPLEMENTATIONS[case["impl"]]
    dtypes = dtype_names(in_fp32(case) if impl.in_fp32 else case)
    lacks_codes = dtypes[1] == INT8.name and not impl.coding
    if lacks_codes or (impl.dtypes is not None and dtypes not in impl.dtypes):
        raise NotImplementedError("it has no step for {} weights with {} state".format(*dtypes))
    impl.require(case)
    if in_a_graph(case.axes) and not impl.capturable:
        raise NotImplementedError("its step cannot be captured in a CUDA graph")


def optimizer_step(case: Case) -> Timed:
    require_support(case)
    name, impl, graphed = case["optimizer"], IMPLEMENTATIONS[case["impl"]], in_a_graph(case.axes)
    case = in_fp32(case) if impl.in_fp32 else case
    settings, model = STEPPING[name], shared_model(case)
    request = Request(name, model, settings.timed, _STEPS_TAKEN, graphed)
    candidates = impl.build(request)
    best = _fastest(candidates, model) if len(candidates) > 1 else 0
    stepper = candidates[best]
    distribution = CODED_DISTRIBUTION if model.is_coded else DISTRIBUTION
    details: dict[str, AxisValue] = {"backend": "", "distribution": distribution}

    def check() -> dict[str, float]:
        small = Request(
            name,
            awkward_model(case),
            settings.sensitive,
            steps_taken=1,
            capturable=graphed,
        )
        check_resumed_step(impl.build(small)[best], small, impl)
        errors = check_resumed_step(stepper, request, impl)
        if idle := next(idle_sets(case)):
            check_resumed_step(stepper, request, impl, idle)
        details["backend"] = stepper.backend()
        return errors | state_size(stepper.optimizer, model)

    def check_replay(replay: Callable[[], object]) -> None:
        check_resumed_step(replace(stepper, step=replay), request, impl)
        details["backend"] = stepper.backend()

    timed = timed_step(
        case,
        model,
        run=stepper.step,
        check=check,
        # A graph keeps the addresses that it was captured with.
        give_gradients=lambda which: model.give_gradients(0 if graphed else which),
        details=details,
        low_bits_itemsize=impl.low_bits_itemsize(case["dtype"]),
        coded_bytes=state_bytes(stepper.optimizer) if model.is_coded else 0,
    )
    return replace(timed, check_replay=check_replay, needs_before=False)


def _fastest(candidates: Sequence[Stepper], model: Model) -> int:
    """Which of a peer's settings wins depends on the device and on the tensors' sizes."""
    model.give_gradients(0)
    times = least_seconds([stepper.step for stepper in candidates], _TRIAL_ROUNDS)
    return times.index(min(times))
