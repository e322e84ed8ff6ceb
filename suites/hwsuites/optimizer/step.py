"""Set up one implementation of the catalogue on a model, for checking and timing."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hwbench.planning.protocol import Case, Timed, in_a_graph
from hwbench.store.schema import AxisValue
from hwbench.timing.loops import least_seconds
from hwsuites.optimizer import workload
from hwsuites.optimizer.catalogue import IMPLEMENTATIONS
from hwsuites.optimizer.checks import check_resumed_step
from hwsuites.optimizer.implementations import Job, Stepper
from hwsuites.optimizer.model import DISTRIBUTION, Model
from hwsuites.optimizer.rules import RULES

_STEPS_TAKEN = 1000
_TRIAL_ROUNDS = 3


def optimizer_step(case: Case) -> Timed:
    name, impl = case["optimizer"], IMPLEMENTATIONS[case["impl"]]
    dtypes = workload.dtype_names(case)
    if impl.dtypes is not None and dtypes not in impl.dtypes:
        raise NotImplementedError("it has no step for {} weights with {} state".format(*dtypes))
    impl.require(case)
    if (graphed := in_a_graph(case.axes)) and not impl.capturable:
        raise NotImplementedError("its step cannot be captured in a CUDA graph")
    rule, model = RULES[impl.rules.get(name, name)], workload.shared_model(case)
    job = Job(name, model, rule.training, _STEPS_TAKEN, graphed)
    candidates = impl.build(job)
    best = _fastest(candidates, model) if len(candidates) > 1 else 0
    stepper = candidates[best]
    details: dict[str, AxisValue] = {"backend": "", "distribution": DISTRIBUTION}

    def check() -> dict[str, float]:
        small = Job(
            name, workload.awkward_model(case), rule.revealing, steps_taken=1, capturable=graphed
        )
        check_resumed_step(impl.build(small)[best], small, rule, impl)
        errors = check_resumed_step(stepper, job, rule, impl)
        details["backend"] = stepper.backend()
        return errors | workload.state_size(stepper.optimizer, model)

    def check_replay(replay: Callable[[], object]) -> None:
        check_resumed_step(replace(stepper, step=replay), job, rule, impl)
        details["backend"] = stepper.backend()

    timed = workload.timed_step(
        case,
        run=stepper.step,
        check=check,
        # A graph keeps the addresses that it was captured with.
        give_gradients=lambda which: model.give_gradients(0 if graphed else which),
        details=details,
        weight_update=impl.weight_update,
    )
    return replace(timed, check_replay=check_replay, needs_before=False)


def _fastest(candidates: Sequence[Stepper], model: Model) -> int:
    """Which of a peer's settings wins depends on the device and on the tensors' sizes."""
    model.give_gradients(0)
    times = least_seconds([stepper.step for stepper in candidates], _TRIAL_ROUNDS)
    return times.index(min(times))
