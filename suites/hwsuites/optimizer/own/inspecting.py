"""Look at a user's class or model factory. These run in a worker, before anything is measured."""

import inspect
from collections.abc import Callable
from typing import Any

from hwbench.errors import InputError, describe
from hwsuites.importing import import_named
from hwsuites.rule_settings import STEPPING


def rule_of(name: str, stated: str | None) -> str:
    """The rule to check it against, which its name or else its arguments give away."""
    make = import_named(name)
    if not callable(make) or (inspect.isclass(make) and not hasattr(make, "step")):
        raise InputError("that is no optimizer. Name a class with step(), or a function giving one")
    try:
        signature = inspect.signature(make)
    except ValueError:
        raise InputError("its arguments cannot be read. Wrap it in a Python function") from None
    rule = stated or _guess(name, signature)
    options = STEPPING[rule].timed
    try:
        signature.bind([], **options)
    except TypeError as error:
        raise InputError(
            f"as {rule} it is called with (params, {', '.join(f'{key}=' for key in options)}), "
            f"which fails: {error}. Wrap it in a function that takes those"
        ) from None
    return rule


def _guess(name: str, signature: inspect.Signature) -> str:
    module, _, attribute = name.casefold().partition(":")
    # Elsewhere an "Adam" often decouples its decay, and so is an AdamW.
    if module in ("torch.optim", "hwoptim") and attribute in STEPPING:
        return attribute
    if ("lion" in attribute) != ("adam" in attribute):
        return "lion" if "lion" in attribute else "adamw"
    if "eps" in signature.parameters:
        return "adamw"
    if "betas" in signature.parameters:
        return "lion"
    for rule, settings in STEPPING.items():
        if settings.timed.keys() <= signature.parameters.keys():
            return rule
    spellings = " or ".join(f"{rule}={name}" for rule in STEPPING)
    raise InputError(f"cannot tell which rule to check it against. Write {spellings}")


def shapes_made_by(name: str) -> list[list[int]]:
    """Of the parameters that need a gradient. One that is tied counts once."""
    import torch

    named = import_named(name)
    model = named if isinstance(named, torch.nn.Module) or not callable(named) else _build(named)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"it gives a {type(model).__name__}. Name a function that returns a torch.nn.Module"
        )
    params = [param for param in model.parameters() if param.requires_grad]
    if any(map(torch.nn.parameter.is_lazy, params)):
        raise InputError("its lazy layers have no shapes yet. Call the model once in the factory")
    return [[*param.shape, *[2] * param.is_complex()] for param in params]


def _build(factory: Callable[[], Any]) -> Any:
    import torch

    try:
        with torch.device("meta"):
            return factory()
    except (Exception, SystemExit):
        # Some factories read their tensors' values, which takes real ones.
        try:
            return factory()
        except (Exception, SystemExit) as error:
            raise InputError(
                f"calling it raised {describe(error)}. It must build the model with no arguments"
            ) from None
