"""Join the timed optimizer steps to the training runs that had the same settings."""

from collections.abc import Iterator

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.report import FrameRow, frame_row
from hwbench.results.result import DeviceResults, Result
from hwsuites.convergence.report.advice import advise
from hwsuites.convergence.report.trials import configuration_name

# In a group with 8-bit state, it steps a model of its own in fp32.
IN_FP32 = "torch-fused-fp32"


def trade_offs(device: DeviceResults) -> Iterator[FrameRow]:
    """Each step's speed and memory, beside the verdict on training runs with the same settings."""
    # Of several workloads, a failure on one counts, and a lack of evidence on one does not.
    candidates = sorted(
        (candidate for advice in advise(device) for candidate in advice.candidates),
        key=lambda candidate: ("undecided", "matches", "rejected").index(candidate.verdict.kind),
    )
    verdicts = {_trained_as(own.runs.first): own.verdict.kind for own in candidates}
    steps = (r for r in common.measured_cold(device, "optimizer") if not r.superseded)
    for key, (result, *_) in grouped(steps, lambda r: (r.values["shapes"], _stepped_as(r))).items():
        dtype, state, impl = _dtypes_and_kernel(result)
        # A weight and its gradient.
        held = 2 * int(dtype.lstrip("bfp")) / 8 + result.number("state_bytes_per_param")
        if held > 0:
            yield frame_row(result, ("optimizer", "shapes"), ("params_per_s",)) | {
                "dtype": dtype,
                "state": state,
                "impl": impl,
                "bytes_per_param": held,
                "verdict": verdicts.get(key[1][:3], "untrained"),
            }


def _dtypes_and_kernel(step: Result) -> tuple[str, str, str]:
    if step.case.variant == IN_FP32:
        return "fp32", "fp32", "torch-fused"
    return str(step.values["dtype"]), common.state_dtype(step), step.case.variant


def _stepped_as(step: Result) -> tuple[object, str, str, str]:
    """The optimizer, kernel and recipe that would train as this step does; and its state."""
    dtype, state, impl = _dtypes_and_kernel(step)
    update = impl.removeprefix("hwoptim") if impl.startswith("hwoptim-") else ""
    recipe = dtype + update
    usual_state = "fp32" if update and recipe != "bf16-stochastic" else dtype
    if state != usual_state:
        recipe += f"-{state}"
    return step.values["optimizer"], impl.removesuffix(update), recipe, state


def _trained_as(run: Result) -> tuple[object, ...]:
    """A run in another mode or with another eps has a longer name, which no step has."""
    return (
        run.values.get("optimizer"),
        run.values.get("impl"),
        configuration_name(run, without="impl"),
    )
