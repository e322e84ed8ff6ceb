"""Set up a case's model and its optimizer, a listed one or a user's, for checking and timing."""

import copy
import inspect
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from hwbench.planning.protocol import Case, RefinedTimed, Timed, in_a_graph
from hwbench.results.common import UNKNOWN_RULE
from hwbench.store.schema import Axes
from hwbench.timing.clocks import least_seconds
from hwoptim.base import FusedOptimizer, backends_used
from hwoptim.formats import INT8, format_of
from hwoptim.muon.newton_schulz import Iteration, fastest_dtype
from hwoptim.rules import RULES
from hwsuites.floats import DTYPES
from hwsuites.importing import import_named
from hwsuites.optimizer.checks import MuonJudge, check_first_steps, check_resumed_step
from hwsuites.optimizer.implementations import IMPLEMENTATIONS, Candidates, Request
from hwsuites.optimizer.model import Model, state_bytes
from hwsuites.optimizer.shapes import (
    IDLE_TENSORS,
    Shape,
    matrices_of,
    newton_schulz_flops,
    shapes_of,
)
from hwsuites.optimizer.user_optimizer import UserOptimizer, facts_of, make_optimizer
from hwsuites.rule_settings import STEPPING, TIMED_MUON, Options, timed_slots

# They end inside a vector, a tile and a chunk.
_AWKWARD_SHAPES: list[Shape] = [(1,), (7,), (65,), (33, 31), (4097,), (70_001,)]
# Too small for 8-bit state; ending inside a block; and in whole blocks, which torchao needs.
_AWKWARD_CODED_SHAPES: list[Shape] = [(65,), (70_001,), (33, 256)]
_STEPS_TAKEN = 1000
_TRIAL_ROUNDS = 3


def _dtype_names(case: Case) -> tuple[str, str]:
    """Name the dtypes of the weights and of the state."""
    return case["dtype"], case["dtype" if case["state_dtype"] == "param" else "state_dtype"]


def _model(case: Case, shapes: list[Shape]) -> Model:
    dtype, state_dtype = ((DTYPES | {INT8.name: torch.int8})[name] for name in _dtype_names(case))
    keys = timed_slots(case["optimizer"])
    roles = [slot.role for slot in RULES[case["optimizer"]].slots if slot.key in keys]
    return Model(shapes, (dtype, state_dtype), case.device, case.seed, roles)


def shared_model(case: Case) -> Model:
    shapes = (matrices_of if case["optimizer"] == "muon" else shapes_of)(case)
    return case.shared("model", lambda: _model(case, shapes))


def _awkward_model(case: Case) -> Model:
    is_coded = case["state_dtype"] == INT8.name
    return _model(case, _AWKWARD_CODED_SHAPES if is_coded else _AWKWARD_SHAPES)


def _idle_sets(case: Case) -> Iterator[set[int]]:
    """Draw the parameters without a gradient, step by step, alike for every implementation."""
    draws, positions = random.Random(case.seed), range(len(shapes_of(case)))
    while True:
        yield set(draws.sample(positions, IDLE_TENSORS.get(case["shapes"], 0)))


def backend_of(optimizer: object, otherwise: str = "torch") -> str:
    """Name the code that ran the last step. Only hwoptim can tell."""
    if isinstance(optimizer, FusedOptimizer):
        return " + ".join(backends_used(optimizer))
    return otherwise


def timed_step(
    case: Case,
    model: Model,
    optimizer: Any,
    check: Callable[[], dict[str, float]],
    details: Axes,
    give_gradients: Callable[[int], object] | None = None,
) -> RefinedTimed:
    """Time an optimizer's step with new gradients each time, and count its work and its state."""
    # A graph keeps the addresses that it was captured with.
    turns, idle = itertools.cycle((0,) if in_a_graph(case.axes) else (1, 0)), _idle_sets(case)

    def before() -> None:
        (give_gradients or model.give_gradients)(next(turns))
        model.withhold_gradients(next(idle))

    def check_and_count() -> dict[str, float]:
        errors, size = check(), state_bytes(optimizer)
        # An optimizer may keep its state out of sight.
        return errors | ({"state_bytes_per_param": size / model.size} if size >= model.size else {})

    weight, state = (dtype.itemsize for dtype in model.dtypes)
    impl, stepping = IMPLEMENTATIONS.get(case["impl"]), STEPPING.get(case["optimizer"])
    kept: float = len(model.slots) * state + (impl.low_bits_itemsize(case["dtype"]) if impl else 0)
    if model.is_coded:
        kept = state_bytes(optimizer) / model.size
    # Where some tensors are idle, all have one size.
    stepped = model.size - IDLE_TENSORS.get(case["shapes"], 0) * model.params[0].numel()
    return RefinedTimed(
        run=optimizer.step,
        check=check_and_count,
        before=before,
        needs_before=False,
        # The gradient is read, and all else is read and written.
        bytes_moved=round((3 * weight + 2 * kept) * stepped),
        flops=stepping.flops_per_param * stepped if stepping else 0,
        counts={"params": stepped},
        details=details,
    )


def supported(case: Case) -> Case:
    """Give the case as its implementation steps it, or raise if that cannot be done here."""
    impl = IMPLEMENTATIONS[case["impl"]]
    if impl.in_fp32:
        # It shares nothing with the others of its group.
        case = replace(
            case, axes={**case.axes, "dtype": "fp32", "state_dtype": "param"}, _shared={}
        )
    dtypes = _dtype_names(case)
    lacks_codes = dtypes[1] == INT8.name and not impl.coding
    if lacks_codes or (impl.dtypes is not None and dtypes not in impl.dtypes):
        raise NotImplementedError("it has no step for {} weights with {} state".format(*dtypes))
    impl.require(case)
    if in_a_graph(case.axes) and not impl.capturable:
        raise NotImplementedError("its step cannot be captured in a CUDA graph")
    return case


def optimizer_step(case: Case) -> Timed:
    case = supported(case)
    rule, impl, model = case["optimizer"], IMPLEMENTATIONS[case["impl"]], shared_model(case)
    request = Request(impl, rule, model, STEPPING[rule].timed, _STEPS_TAKEN, in_a_graph(case.axes))
    setting, optimizer = _fastest(request.build(), model)
    details: Axes = {"backend": "", "distribution": model.distribution}

    def check_step(step: Callable[[], object]) -> dict[str, float]:
        errors = check_resumed_step(request, optimizer, step)
        if idle := next(_idle_sets(case)):
            check_resumed_step(request, optimizer, step, idle)
        details["backend"] = backend_of(optimizer, setting)
        return errors

    def check() -> dict[str, float]:
        sensitive = STEPPING[rule].sensitive
        small = replace(request, model=_awkward_model(case), options=sensitive, steps_taken=1)
        on_small = small.build()[setting]
        check_resumed_step(small, on_small, on_small.step)
        return check_step(optimizer.step)

    return replace(timed_step(case, model, optimizer, check, details), check_replay=check_step)


def _fastest(candidates: Candidates, model: Model) -> tuple[str, torch.optim.Optimizer]:
    """Try a peer's settings. Which of them wins depends on the device and on the tensors' sizes."""
    times = [0.0]
    if len(candidates) > 1:
        model.give_gradients(0)
        times = least_seconds([each.step for each in candidates.values()], _TRIAL_ROUNDS)
    return list(candidates.items())[times.index(min(times))]


def _muons_products(case: Case) -> tuple[str, int]:
    """Name the format of the case's Newton-Schulz products, and count the operations that run."""
    impl, device = IMPLEMENTATIONS[case["impl"]], torch.device(case.device)
    if impl.peer:
        return impl.ns_dtype or "bf16", sum(map(newton_schulz_flops, matrices_of(case)))
    asked = DTYPES.get(impl.ns_dtype, "auto")
    shapes = ((shape[0], math.prod(shape[1:])) for shape in matrices_of(case))
    flops = sum(Iteration(shape, device, asked).flops for shape in shapes)
    return format_of(fastest_dtype(device) if isinstance(asked, str) else asked).name, flops


def products_seconds(dtype: str, flops: int, device: str) -> float:
    """Predict the time of Newton-Schulz products, from the slower of their two layouts."""
    from hwsuites.hardware.peak import largest_square

    return flops / min(largest_square(way, dtype, "strict", device)[1] for way in ("NN", "NT"))


def muon_seconds(case: Case) -> float:
    return products_seconds(*_muons_products(case), case.device)


def muon_step(case: Case) -> Timed:
    case = supported(case)
    if not matrices_of(case):
        raise NotImplementedError("this model has no matrix for Muon")
    impl, model = IMPLEMENTATIONS[case["impl"]], shared_model(case)
    products, flops = _muons_products(case)
    if impl.peer and any(param.ndim > 2 for param in model.params):
        raise NotImplementedError("torch's Muon takes no convolutions")
    options = dict(TIMED_MUON)
    if impl.ns_dtype and not impl.peer:
        options["ns_dtype"] = DTYPES.get(impl.ns_dtype, impl.ns_dtype)
    (optimizer,) = Request(impl, "muon", model, options, 1, in_a_graph(case.axes)).build().values()
    judge = case.shared("judge", lambda: MuonJudge(model))
    # The engine sets the rate against the peak of this `precision`.
    details: Axes = {"precision": products, "distribution": model.distribution}

    def check(step: Callable[[], object] = optimizer.step) -> dict[str, float]:
        # torch's norm of a large matrix is sound for bf16, and loses digits of fp32.
        error = judge.error_of(step, "bf16" if impl.peer else products)
        details["backend"] = backend_of(optimizer)
        return {"rel_error": error}

    timed = timed_step(case, model, optimizer, check, details)
    return replace(timed, flops=flops, check_replay=check)


class _UsersStepper:
    """A user's new optimizer, of which only the constructor and `step` are known.

    It steps with gradients of its own if it may use them as scratch space.
    """

    def __init__(
        self, named: UserOptimizer, model: Model, options: Options, *, copies_gradients: bool = True
    ) -> None:
        model.reset_sample()
        self.model, self._options = model, options
        self._copies = [torch.empty_like(param) for param in model.params if copies_gradients]
        dtype, state_dtype = model.dtypes
        make = import_named(named.name)
        takes = inspect.signature(make).parameters
        is_ours = inspect.isclass(make) and issubclass(make, FusedOptimizer)
        if is_ours and "weight_update" in takes and not named.is_unknown:
            # The work that its row names, and that its peers do.
            options = options | {"weight_update": "nearest", "state_dtype": state_dtype}
        elif state_dtype != dtype and "state_dtype" in takes:
            options = options | {"state_dtype": state_dtype}
        self.optimizer = make_optimizer(named, list(model.params), options)
        self.wrote_gradients = False

    def give_gradients(self, which: int) -> None:
        self.model.give_gradients(which)
        for param, private in zip(self.model.params, self._copies, strict=False):
            param.grad = private.copy_(param.grad)  # type: ignore[arg-type]

    def step_with(self, which: int) -> None:
        self.give_gradients(which)
        given = [param.grad for param in self.model.params if param.grad is not None]
        before = self.model.sample(given)
        self.optimizer.step()
        if not torch.equal(before, self.model.sample(given)):
            if not self._copies:
                raise AssertionError("the step changed the gradients, but only on this model")
            self.wrote_gradients = True

    def check(self, rule: str) -> dict[str, float]:
        try:
            return check_first_steps(self.step_with, self.model, rule, self._options)
        except AssertionError as error:
            hint = f"If it has another rule, write {UNKNOWN_RULE}= before it"
            raise AssertionError(f"checked as {rule}: {error}. {hint}") from error

    def timed(self, case: Case, check: Callable[[], dict[str, float]], facts: Axes) -> RefinedTimed:
        details = {"distribution": self.model.distribution, **facts}
        return timed_step(case, self.model, self.optimizer, check, details, self.give_gradients)


def users_step(case: Case) -> Timed:
    if in_a_graph(case.axes):
        raise NotImplementedError("nothing shows that its step count advances in a CUDA graph")
    named, rule = UserOptimizer.of(case["impl"]), case["optimizer"]
    if named.is_unknown:
        return _unknown_step(case, named)
    if case["state_dtype"] == INT8.name:
        raise NotImplementedError("nothing says how its 8-bit state would be read, to check it")

    # On buffers of its own, so that a class which cannot do this case spoils nothing shared.
    trial = _UsersStepper(named, _awkward_model(case), STEPPING[rule].timed)
    trial.step_with(0)
    _require_state_dtype(trial.optimizer, trial.model, timed_slots(rule)[0])
    # The same memory under parameters of its own: a class that assigns to `.data` would otherwise
    # make the others of its group plan anew at every step.
    model = copy.copy(shared_model(case))
    model.params = [torch.nn.Parameter(param.detach()) for param in model.params]
    scribbles = trial.wrote_gradients
    stepper = _UsersStepper(named, model, STEPPING[rule].timed, copies_gradients=scribbles)

    def check() -> dict[str, float]:
        _UsersStepper(named, _awkward_model(case), STEPPING[rule].sensitive).check(rule)
        return stepper.check(rule)

    return replace(stepper.timed(case, check, {}), needs_before=scribbles)


def _unknown_step(case: Case, named: UserOptimizer) -> Timed:
    """Step weights of its own, since nothing says that it leaves them fit for the others to use."""
    if case["state_dtype"] != "param":
        raise NotImplementedError("its own arguments decide the dtype of its state")
    model = copy.copy(shared_model(case))
    model.params = [torch.nn.Parameter(param.detach().clone()) for param in model.params]
    stepper = _UsersStepper(named, model, STEPPING[case["optimizer"]].timed)
    before = model.sample(model.params)
    for which in (0, 1, 0):
        stepper.step_with(which)

    def check() -> dict[str, float]:
        if not all(param.isfinite().all() for param in model.params):
            raise AssertionError("its first steps left a weight that is not finite")
        if torch.equal(before, model.sample(model.params)):
            raise AssertionError("its first steps moved no weight")
        return {}

    timed = stepper.timed(case, check, facts_of(named, stepper.optimizer))
    # The bytes and the operations that AdamW's step takes are not this one's.
    return replace(timed, bytes_moved=0, flops=0, needs_before=stepper.wrote_gradients)


def _require_state_dtype(optimizer: Any, model: Model, first_slot: str) -> None:
    """A row names its state's dtype and counts its bytes, so they must be the true ones."""
    param = max(model.params, key=torch.numel)
    state = getattr(optimizer, "state", {}).get(param, {})
    tensors = [state[first_slot]] if first_slot in state else state.values()
    found = [t.dtype for t in tensors if torch.is_tensor(t) and t.numel() == param.numel()]
    if found.count(model.dtypes[1]) >= (1 if first_slot in state else len(model.slots)):
        return
    if len(found) < len(model.slots) and first_slot not in state:
        if model.dtypes == (torch.float32, torch.float32):
            # With state that is out of sight, only here does the check vouch for its precision.
            return
        raise NotImplementedError(
            "the dtype of its moments is unknown: keep them in optimizer.state[param]"
        )
    names = {dtype: name for name, dtype in DTYPES.items()}
    kept = " and ".join(dict.fromkeys(names.get(dtype, str(dtype)) for dtype in found))
    raise NotImplementedError(f"it keeps its state in {kept}, not in {names[model.dtypes[1]]}")
