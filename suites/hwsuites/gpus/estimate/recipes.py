"""Which recipes can be estimated, and what their optimizer keeps. It needs no torch."""

from collections.abc import Iterable

from hwbench.errors import InputError, choose
from hwsuites.convergence.recipes import RECIPES, Recipe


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
            raise InputError(
                f"--recipe {name} cannot be estimated from a model's config: measure it with "
                f"`hwbench run finetune`, or choose from {', '.join(USUAL_RECIPES)}"
            )
    return recipes
