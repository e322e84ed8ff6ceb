"""What one step of a rule must give in float64, and how far rounding may take it from that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hwoptim.reference import exact_step
from hwsuites.rule_settings import Options

# Roundings on the way from the inputs to a result, with room for the reference's own in fp64.
_ROUNDINGS = 12
_LION_ROUNDINGS = 6


@dataclass(frozen=True)
class Inputs:
    """Sampled values, in float64, as they were before update number `step`."""

    weight: Tensor
    grad: Tensor
    slots: Sequence[Tensor]
    # The size of the terms that the first moment was summed from, however much they cancelled.
    mean_size: Tensor
    step: int
    options: Options


class Roundoffs(NamedTuple):
    # Of one operation of the implementation, and of one in at least fp32.
    own: float
    wide: float


class Expected(NamedTuple):
    value: Tensor
    # How far the arithmetic may stray from it, before the result is rounded for storing.
    slack: Tensor


@dataclass(frozen=True)
class Prediction:
    weight: Expected
    slots: Sequence[Expected]
    # What the reported error is measured from.
    exact_weight: Tensor
    update_size: Tensor
    mean_size: Tensor


# It also takes the weights that the step gave, to tell which of several right answers it chose.
Predictor = Callable[[Inputs, Roundoffs, Tensor], Prediction]


def predictor(name: str) -> Predictor:
    """For a rule, or for a peer's form of one. A rule that is smooth needs none of its own."""
    return _OWN_PREDICTORS.get(name, partial(_by_derivatives, name))


def _by_derivatives(rule: str, given: Inputs, roundoffs: Roundoffs, _: Tensor) -> Prediction:
    """An input reaches a result through a term of size |input x derivative|, which gets rounded."""
    inputs = [t.clone().requires_grad_() for t in (given.weight, given.grad, *given.slots)]
    sizes = [given.weight.abs(), given.grad.abs(), given.mean_size, *map(abs, given.slots[1:])]
    with torch.enable_grad():
        exact = exact_step(rule, inputs[0], inputs[1], inputs[2:], given.step, **given.options)
        slopes = [
            torch.autograd.grad(result.sum(), inputs, retain_graph=True, materialize_grads=True)
            for result in exact
        ]
    weight, *slots = (result.detach() for result in exact)
    weight_terms, *slot_terms = (
        sum((size * slope.abs() for size, slope in zip(sizes, own, strict=False)), 0 * weight)
        for own in slopes
    )
    # The update can be large and yet depend little on any input, as a ratio of moments does.
    update = torch.maximum((weight - given.weight).abs(), weight_terms - given.weight.abs())
    arithmetic = _ROUNDINGS * roundoffs.own
    return Prediction(
        Expected(weight, arithmetic * (given.weight.abs() + update)),
        [Expected(slot, arithmetic * terms) for slot, terms in zip(slots, slot_terms, strict=True)],
        weight,
        update,
        slot_terms[0] if slots else given.mean_size,
    )


def _adamw(given: Inputs, roundoffs: Roundoffs, _: Tensor) -> Prediction:
    def step(weight: Tensor, grad: Tensor, slots: Sequence[Tensor]) -> list[Tensor]:
        return exact_step("adamw", weight, grad, slots, given.step, **given.options)

    weight, mean, square = step(given.weight, given.grad, given.slots)
    sizes = 0 * given.weight, given.grad.abs(), [given.mean_size, given.slots[1]]
    update, mean_terms, square_terms = map(torch.abs, step(*sizes))
    arithmetic = _ROUNDINGS * roundoffs.own
    # Rounding beta2 before it is subtracted from 1 is a common and legitimate choice.
    rounded_beta = roundoffs.wide / (1 - given.options["betas"][1])
    weight_slack = arithmetic * (given.weight.abs() + update) + rounded_beta * update
    square_slack = arithmetic * square_terms + roundoffs.wide * given.grad.square()
    slots = [Expected(mean, arithmetic * mean_terms), Expected(square, square_slack)]
    return Prediction(Expected(weight, weight_slack), slots, weight, update, mean_terms)


def _debiased_adamw(given: Inputs, roundoffs: Roundoffs, found: Tensor) -> Prediction:
    """The same weights from moments that are stored with their bias already corrected."""
    step = given.step
    betas = tuple(b * (1 - b ** (step - 1)) / (1 - b**step) for b in given.options["betas"])
    options = given.options | {"betas": betas, "correct_bias": False}
    return _adamw(replace(given, options=options), roundoffs, found)


def _lion(given: Inputs, roundoffs: Roundoffs, found: Tensor) -> Prediction:
    (mean,), options = given.slots, given.options
    lr, (beta1, beta2) = options["lr"], options["betas"]
    weight, new_mean = exact_step("lion", given.weight, given.grad, [mean], given.step, **options)
    # Some kernels blend as (m - g) * beta + g, in which the whole of g is rounded.
    terms = _LION_ROUNDINGS * (given.mean_size + given.grad.abs())
    blend = beta1 * mean + (1 - beta1) * given.grad
    decayed = weight + lr * blend.sign()
    nearest = decayed - lr * ((decayed - found) / lr).nan_to_num().round().clamp(-1, 1)

    def weight_at(roundoff: float) -> Tensor:
        """Where rounding can take the blend to zero or past it, each of the signs is right."""
        return torch.where(blend.abs() <= roundoff * terms, nearest, weight)

    slack = _LION_ROUNDINGS * roundoffs.own * (given.weight.abs() + lr)
    return Prediction(
        Expected(weight_at(roundoffs.own), slack),
        [Expected(new_mean, roundoffs.own * terms)],
        weight_at(roundoffs.wide),
        torch.full_like(blend, lr),
        beta2 * given.mean_size + (1 - beta2) * given.grad.abs(),
    )


_OWN_PREDICTORS: dict[str, Predictor] = {
    "adamw": _adamw,
    "debiased adamw": _debiased_adamw,
    "lion": _lion,
}
