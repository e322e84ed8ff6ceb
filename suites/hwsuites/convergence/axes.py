"""Read the numbers that a suite gives a training run, and say which combinations exist."""

from collections.abc import Callable
from contextlib import suppress

from hwbench.errors import InputError, quote
from hwbench.store.schema import Axes, AxisValue
from hwsuites.convergence.own import is_text_file
from hwsuites.convergence.recipes import Configuration, is_for_embeddings
from hwsuites.convergence.sizes import SIZES, Size
from hwsuites.convergence.workload import LEAST_STEPS, MOST_STEPS
from hwsuites.rule_settings import SETTINGS

LR_SHARES = {"usual": 1.0, "tenth": 0.1}
# In a suite file, the workload that stands for the model on the command line.
GIVEN_MODEL = "--model"


def _number(
    axis: str, kind: type[int] | type[float], low: float, high: float, *words: str
) -> Callable[[str], AxisValue | None]:
    def parse(text: str) -> AxisValue | None:
        if text.strip().casefold() in words:
            return None
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        number = "a whole number" if kind is int else "a number"
        allowed = [f"{number} from {low:,} to {high:,}", *words]
        raise InputError(f"{axis} must be {', or '.join(allowed)}, not {quote(text)}")

    return parse


PARSERS: dict[str, Callable[[str], AxisValue | None]] = {
    "workload": lambda text: GIVEN_MODEL if text == GIVEN_MODEL else None,
    "lr": _number("lr", float, 1e-12, 1_000_000, *LR_SHARES),
    "eps": _number("eps", float, 1e-30, 1),
    "seed": _number("seed", int, 0, 1_000_000_000),
    "steps": _number("steps", int, LEAST_STEPS, MOST_STEPS, "usual"),
}


def size_of(axes: Axes) -> Size | None:
    """None for a user's own workload."""
    name = str(axes["workload"])
    sizes = SIZES.get("transformer" if is_text_file(name) else name)
    return sizes[str(axes["size"])] if sizes else None


def is_a_run(axes: Axes) -> bool:
    sparse = axes["workload"] == "skip-gram"
    fits = size_of(axes) is None or sparse == is_for_embeddings(axes["optimizer"])
    return fits and Configuration.of(axes).exists


def rate(usual: float, share: str, optimizer: AxisValue) -> float:
    return float(f"{usual * LR_SHARES[share] * SETTINGS[str(optimizer)].lr_factor:.3g}")


def with_numeric_lr(axes: Axes) -> Axes:
    size, lr = size_of(axes), axes["lr"]
    if size is None or not isinstance(lr, str):
        return axes
    return axes | {"lr": rate(size.lr, lr, axes.get("optimizer", "adamw"))}
