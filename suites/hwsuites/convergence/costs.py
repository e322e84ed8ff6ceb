"""Predict the memory and the time of a training case. Only a worker's calls import torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from hwbench.device_kinds import HOST
from hwbench.planning.protocol import Case
from hwoptim.rules import RULES
from hwsuites import ITEMSIZES
from hwsuites.convergence.axes import NETWORKS, size_of
from hwsuites.convergence.job import NF4_BITS, is_fine_tuning
from hwsuites.convergence.recipes import RECIPES, Configuration, Recipe

# Of fp32's activations, those that stay as large when the products are in 16 bits: the loss's.
_ALWAYS_WIDE = 0.4
# For each weight, what a step that counts lost updates holds: two float64 copies and a flag.
_WATCHING_BYTES = 17
# A step whose 16-bit products are formed in fp32 takes about this many times as long as fp32's.
_WIDENED_COST = 1.5
# Beside a run's own steps, those that are timed or that the held-out loss is worth.
_FURTHER_STEPS = 12
# Rough, for --dry-run.
_SECONDS_PER_STEP = {"brief": 0.008, "small": 0.012, "large": 0.04}


class WorkloadSize(NamedTuple):
    """A workload's size, as a plan holds it."""

    weights: float
    # What the passes of a step hold in fp32, but for the weights' gradients.
    activation_bytes: float
    steps: float
    # If above 0, it stands for the suite's setting, which a preset has chosen for its own models.
    max_call_s: float = 0
    # Of the weights, those that are not trained, and of these those that are in 4 bits.
    frozen: float = 0
    packed: float = 0
    # Under checkpointing, the activations that a step would hold without it.
    whole_bytes: float = 0
    # It is about to be launched, so its own rate is judged and nothing is trained in vain.
    is_a_job: float = 0
    # Where fp8 has to be emulated, whole runs of it have been asked for.
    trains_fp8: float = 0

    @property
    def trained(self) -> float:
        return self.weights - self.frozen

    def base_bytes(self, format: str) -> float:
        return (self.frozen - self.packed) * ITEMSIZES[format] + self.packed * NF4_BITS / 8

    @property
    def fp32_bytes(self) -> float:
        return 4 * self.trained + self.base_bytes("fp32")


def workload_size(case: Case) -> WorkloadSize | None:
    """None for a workload of ours."""
    known = case.inputs.workloads.get(case["workload"])
    return WorkloadSize(*(known.get(name, 0) for name in WorkloadSize._fields)) if known else None


def resident_bytes(dimensions: WorkloadSize, recipe: Recipe, optimizer: str = "adamw") -> int:
    state = recipe.state_bytes(min(2, len(RULES[optimizer].slots)))
    own = dimensions.trained * (ITEMSIZES[recipe.weights] + state)
    return int(own + dimensions.base_bytes(recipe.frozen))


def step_bytes(dimensions: WorkloadSize, recipe: Recipe, optimizer: str = "adamw") -> int:
    """The peak of one step, as a user's own loop would have it."""
    products = ITEMSIZES[recipe.products]
    cast = dimensions.trained if recipe.base else dimensions.weights - dimensions.packed
    gradients = dimensions.trained * ITEMSIZES[recipe.weights]
    share = max(products / 4, _ALWAYS_WIDE + (1 - _ALWAYS_WIDE) * products / 4)
    passing = (
        gradients + bool(recipe.autocast) * products * cast + share * dimensions.activation_bytes
    )
    return resident_bytes(dimensions, recipe, optimizer) + int(passing)


def screening_memory(case: Case) -> int:
    """Count the untrained model too, which for a pretrained one lies on the host."""
    recipe = RECIPES[str(case.axes.get("recipe", "fp32"))]
    if (dimensions := workload_size(case)) is None:
        size = size_of(case.axes)
        return int(size.memory_bytes * max(1, ITEMSIZES[recipe.weights] / 4)) if size else 0
    has_spare = case.device == HOST or not is_fine_tuning(case["workload"])
    spare = dimensions.fp32_bytes if has_spare else 0
    return step_bytes(dimensions, recipe, case["optimizer"]) + int(spare)


def run_memory(case: Case) -> int:
    """Count the fp32 run that it is judged against, and the copy that gives the held-out loss."""
    if (dimensions := workload_size(case)) is None:
        return screening_memory(case)
    baseline = replace(case, axes={**case.axes, "recipe": "fp32"})
    peak, judge = max(map(screening_memory, (case, baseline))), int(dimensions.fp32_bytes)
    if is_fine_tuning(case["workload"]):
        recipe = RECIPES[case["recipe"]]
        held = resident_bytes(dimensions, recipe, case["optimizer"])
        return max(peak, held + judge * (recipe.frozen != "fp32"))
    return peak + judge + kept_memory(baseline) + int(_WATCHING_BYTES * dimensions.trained)


def kept_memory(case: Case) -> int:
    """Count the model that waits for the others of its group, to be timed in turn with them."""
    dimensions = workload_size(case)
    if dimensions is None or is_fine_tuning(case["workload"]):
        return 0
    return resident_bytes(dimensions, RECIPES[case["recipe"]], case["optimizer"])


def call_limit(case: Case) -> float | None:
    dimensions = workload_size(case)
    return dimensions.max_call_s if dimensions else None


def least_seconds(case: Case) -> float:
    """For a user's workload it only says that the case is long, and a trial gives the time."""
    return 1e-3 if workload_size(case) else _SECONDS_PER_STEP[case["size"]] * _steps(case)


def _steps(case: Case) -> float:
    known = workload_size(case) or size_of(case.axes)
    usual = known.steps if known else 0
    return usual if case["steps"] == "usual" else int(case["steps"])


def run_seconds(case: Case, steps: float | None = None) -> float:
    """Predict a whole case of a user's workload from a trial."""
    if workload_size(case) is None:
        return 0.0
    steps = _FURTHER_STEPS + (_steps(case) if steps is None else steps)
    is_widened = case.device == HOST and ITEMSIZES[RECIPES[case["recipe"]].products] < 4
    return steps * step_seconds(case) * (_WIDENED_COST if is_widened else 1)


def step_seconds(case: Case) -> float:
    """Predict a step. Of our workloads, only a large one is ever too slow.

    A user's is tried in fp32. No recipe trains much slower: see `trainer.products_for`.
    """
    if workload_size(case):
        return _tried(case["workload"], case["size"], case["optimizer"], case.device)
    if (size := size_of(case.axes)) is None or case["size"] != "large":
        return 0.0
    products = RECIPES[str(case.axes.get("recipe", "fp32"))].products
    return size.flops / min(product_rates(products, case.device, layouts=("NT",)))


@cache
def _tried(name: str, size: str, optimizer: str, device: str) -> float:
    from hwbench.timing.clocks import synchronised_timer
    from hwsuites.convergence.task import task_named
    from hwsuites.convergence.trainer import TimedStep, Trainer, in_mode

    task = task_named(name, size, device, 0, None)
    configuration = Configuration(optimizer, "", "", "", 0, task.workload.lr, 0).baseline
    with in_mode("strict", task.device):
        step = TimedStep(Trainer(task, configuration), from_the_start=False)
        # The first step allocates the optimizer's state, and may compile.
        for _ in range(2):
            start = synchronised_timer()
            step.prepare()
            step.run()
    return synchronised_timer() - start


def product_rates(dtype: str, device: str, layouts: Sequence[str] = ("NT", "NN")) -> list[float]:
    """Time products roughly, in fp32 and in `dtype`: the FLOP/s of each one's slower layout."""
    from hwbench.running.switches import current_switches, switched_to
    from hwsuites.hardware.peak import largest_square

    with switched_to(current_switches()):
        return [
            min(largest_square(layout, name, "strict", device)[1] for layout in layouts)
            for name in ("fp32", dtype)
        ]


def network_state(case: Case) -> int:
    """Count the weights and two moments, in the widest format that the recipe holds."""
    itemsize = max(4, ITEMSIZES[RECIPES[case["recipe"]].weights])
    return 3 * itemsize * NETWORKS[case["network"]].weights


def network_memory(case: Case) -> int:
    """The group shares two models in fp32 and a gradient in float64, whose making takes as much."""
    network, state = NETWORKS[case["network"]], network_state(case)
    itemsize = state // (3 * network.weights)
    return state + 24 * network.weights + itemsize * (network.weights + network.activations)


def network_seconds(case: Case) -> float:
    """One block always runs, but in a precision that is far slower than fp32 in some layout."""
    network = NETWORKS[case["network"]]
    fp32, rate = product_rates(RECIPES[case["recipe"]].products, case.device)
    return 0.0 if network.layers == 1 and rate > fp32 / 2 else network.flops / min(fp32, rate)
