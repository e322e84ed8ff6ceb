"""What a trace of a training step finds, and which recipes can be traced. It needs no torch."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hwbench.errors import InputError, choose
from hwsuites.convergence.recipes import RECIPES, Recipe
from hwsuites.gemm.shapes import Shape


class Kernels(Enum):
    """Whose kernels torch picks, which decides what a step keeps for its backward pass."""

    CPU = auto()
    GPU = auto()
    # Before Ampere there is no flash attention.
    OLD_GPU = auto()


class Work(Enum):
    PRODUCT = auto()
    ATTENTION = auto()
    RANDOM = auto()
    # Anything else that reads or writes a tensor.
    STREAM = auto()
    # A view or an allocation, which costs only its call.
    NOTHING = auto()


class Operation(NamedTuple):
    work: Work
    bytes_moved: int = 0
    # The size of the largest tensor that it allocates.
    new_bytes: int = 0
    # Of its result, or for attention of its scores.
    elements: int = 0
    flops: int = 0
    is_narrow: bool = False
    shape: Shape | None = None
    # Whether the rows of its matrices start at multiples of 16 bytes, as tensor cores want.
    is_aligned: bool = True


@dataclass(frozen=True)
class Step:
    parameters: int
    # The most that its tensors take at once, which is what torch.cuda.max_memory_allocated counts.
    peak_bytes: int
    # Those of the forward and backward passes, and how often each runs.
    operations: Counter[Operation]
    # Whether its attention would be slower without flash attention's kernel for grouped heads.
    needs_flash: bool

    @property
    def flops(self) -> int:
        return sum(operation.flops * count for operation, count in self.operations.items())


def can_be_estimated(recipe: Recipe) -> bool:
    """A recipe with any other part would get the figures of one without it."""
    return recipe == Recipe(
        weights=recipe.weights,
        autocast=recipe.autocast,
        scaled=recipe.scaled,
        weight_update=recipe.weight_update,
        fp32_state=recipe.fp32_state,
        int8_state=recipe.int8_state,
    )


def keeps_its_updates(recipe: Recipe) -> bool:
    """Whether it has what its formats need in order to train as fp32 does."""
    return not recipe.is_pure and (recipe.scaled or recipe.products != "fp16")


def state_bytes(recipe: Recipe) -> float:
    """What AdamW keeps for each parameter: two moments, and any low bits."""
    return recipe.state_bytes(slots=2)


# Pure bf16 is here because many use it. No answer names it while another recipe is asked about.
USUAL_RECIPES = [
    name
    for name, recipe in RECIPES.items()
    if can_be_estimated(recipe) and name != "fp64"
    if keeps_its_updates(recipe) or name == "bf16"
    if not (recipe.int8_state or recipe.weight_update == "master24")
]


def parse_recipes(arguments: Iterable[str]) -> list[str]:
    """Each `--recipe` may list several, with commas."""
    asked = (name for names in arguments for name in names.split(","))
    recipes = list(dict.fromkeys(choose(name, RECIPES, "recipe") for name in asked))
    for name in recipes:
        if not can_be_estimated(RECIPES[name]):
            preset = "convergence" if RECIPES[name].makes_kernels else "finetune"
            raise InputError(
                f"--recipe {name} cannot be estimated from a model's config: measure it with "
                f"`hwbench run {preset}`, or choose from {', '.join(USUAL_RECIPES)}"
            )
    return recipes
