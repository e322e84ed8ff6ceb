"""Step an optimizer on a model, and judge the weights and the state that it leaves."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hwoptim import codes
from hwoptim.reference import exact_step, moments_at
from hwoptim.rules import LOW_BITS, RULES
from hwsuites.floats import DTYPES, roundoff, ulp
from hwsuites.optimizer import predictions
from hwsuites.optimizer.implementations import Request
from hwsuites.optimizer.model import Model
from hwsuites.optimizer.predictions import Expected, Inputs, predictor
from hwsuites.rule_settings import TIMED_MUON, Options, timed_slots

# The second step reads the slots, and the third shows that they decay.
_STEPS_FROM_THE_START = 3
# Of 8-bit moments' norm. It keeps a scale that is far too large from passing with its coarse codes.
_LARGEST_ERROR = 0.05
# How far Muon's update may be from float64's, in roundings of its products, by their bits. In
# bf16 a sound one is about 3 off. In fp32 the long sums add most.
_ROUNDINGS = {16: 25, 32: 1000}
# Its iteration leaves singular values in this range, and so their root mean square.
_LEAST_SIZE, _MOST_SIZE = 0.5, 1.5


def check_resumed_step(
    request: Request, optimizer: Optimizer, step: Callable[[], object], idle: Collection[int] = ()
) -> dict[str, float]:
    """Judge the weights and all the state after one step, and return the weights' error.

    The parameters at the `idle` positions get no gradient, and nothing of theirs may change.
    """
    model, impl, update = request.model, request.impl, request.impl.weight_update
    # `before` and `after` hold samples of the weights, the gradients, each slot and any low bits.
    before = [*model.reset_sample(), *(slot.values for slot in _coded_slots(request, optimizer))]
    low_bits = []
    if update in LOW_BITS:
        low_bits = [optimizer.state[param][LOW_BITS[update].key] for param in model.params]
        before.append(_low_bits_for(before[0], update))
        model.put_sample(low_bits, before[-1])
    model.withhold_gradients(idle)

    counts = _step_counts(optimizer, model)
    step()
    due = {holder: count + (holder not in idle) for holder, count in counts.items()}
    if _step_counts(optimizer, model) != due and counts:
        raise AssertionError("a step count did not advance by one")
    coded = _coded_slots(request, optimizer)
    after = [*model.read_sample(), *(slot.values for slot in coded)]
    after += [model.sample(low_bits)] if low_bits else []
    if not torch.equal(before[1], after[1]):
        raise AssertionError("the step changed the gradients")
    resting = model.in_sample(idle)
    if not all(torch.equal(a[resting], b[resting]) for a, b in zip(before, after, strict=True)):
        raise AssertionError("the step changed a parameter that had no gradient, or its state")

    before, after = ([stream[~resting] for stream in both] for both in (before, after))
    old, new = (predictions.whole_weight(update, both[0], both[-1]) for both in (before, after))
    grad, *slots = (stream.double() for stream in before[1 : 2 + len(coded or model.slots)])
    number, dtype = max(due.values(), default=request.steps_taken + 1), model.dtypes[0]
    given = Inputs(old, grad, slots, slots[0].abs() if slots else 0 * old, number, request.options)
    predict = predictor(impl.predictions.get(request.rule, request.rule))
    prediction = predict(given, predictions.roundoffs_of(dtype, widens=impl.widens), new)

    is_stochastic = update == "stochastic"
    require = predictions.require_stochastic if is_stochastic else predictions.require_nearest
    if low_bits:
        predictions.require_with_low_bits(update, after[0], after[-1], prediction.weight)
    else:
        require("weight", after[0], prediction.weight)
    for place, expected in enumerate(prediction.slots):
        role = RULES[request.rule].slots[place].role
        if coded:
            coded[place].require_rounded(role, expected, ~resting)
        else:
            require(role, after[2 + place], expected)
    return predictions.weight_errors(old, new, prediction, dtype)


def check_first_steps(
    step: Callable[[int], object], model: Model, rule: str, options: Options
) -> dict[str, float]:
    """Judge a new optimizer by its weights alone, for when its state's layout is unknown.

    `step` takes the number of the model's gradient set to step with.
    """
    dtype, state_dtype = model.dtypes
    roundoffs = max(predictions.roundoffs_of(each, widens=False) for each in model.dtypes)
    limits = torch.finfo(state_dtype)
    old = model.sample(model.params).double()
    slots: Sequence[Tensor] = [0 * old] * len(model.slots)
    mean_size = 0 * old
    for number in range(1, _STEPS_FROM_THE_START + 1):
        grad = model.sample(model.gradient_sets[number % 2]).double()
        step(number % 2)
        found = model.sample(model.params)
        given = Inputs(old, grad, slots, mean_size, number, options)
        prediction = predictor(rule)(given, roundoffs, found.double())
        slots, mean_size = [slot.value for slot in prediction.slots], prediction.mean_size
        # A young second moment is subnormal in fp16, and has only a few bits.
        lost = sum(number * limits.smallest_normal * limits.eps / square for square in slots[1:])
        slack = prediction.weight.slack + lost * prediction.update_size
        expected = Expected(prediction.weight.value, slack)
        predictions.require_nearest(f"weight after step {number}", found, expected)
        errors = predictions.weight_errors(old, found.double(), prediction, dtype)
        old = found.double()
    return errors


def _low_bits_for(weight: Tensor, update: str) -> Tensor:
    """Make up bits below the weight's last, so that a step which ignores them is caught."""
    shares = torch.rand(len(weight), generator=torch.Generator().manual_seed(0)) - 0.5
    if update == "master24":
        return (255 * shares).to(torch.int8)
    rest = 0.5 * shares * ulp(weight.double().abs(), weight.dtype)
    return rest.to(weight.dtype) if update == "kahan" else (weight.double() + rest).float()


def _step_counts(optimizer: Optimizer, model: Model) -> dict[int, int]:
    """Read them by the parameter's position; -1 stands for a count that the whole group shares."""
    holders = dict(enumerate(optimizer.state[param] for param in model.params))
    holders[-1] = optimizer.param_groups[0]
    return {index: int(holder["step"]) for index, holder in holders.items() if "step" in holder}


class _Blocks(NamedTuple):
    """8-bit moments. An element is its byte's entry in the table, times its block's scale."""

    codes: Tensor
    scales: Tensor
    table: Tensor
    length: int
    is_stochastic: bool = False
    # How far its maker may miss a value before it picks the code, as a share of the block's scale.
    coarseness: float = 0.0


def _read_slot(coding: str, state: Mapping[str, Any], key: str, place: int) -> _Blocks | Tensor:
    """Read an implementation's moments without its own code. A small tensor keeps floats."""
    if coding == "hwoptim" and key not in state:
        coded, scales = (state[name] for name in codes.keys_of(key))
        table = moments_at(torch.arange(256, dtype=torch.uint8).view(coded.dtype), torch.ones(()))
        return _Blocks(coded, scales, table, codes.BLOCK, is_stochastic=True)
    slot = state[f"state{place + 1}" if coding == "bitsandbytes" else key]
    if coding == "bitsandbytes" and not slot.is_floating_point():
        scales, table = state[f"absmax{place + 1}"], state[f"qmap{place + 1}"]
        # On a CPU it finds a code in a table of 65,536 evenly spaced values from -1 to 1.
        return _Blocks(slot, scales, table, 256, coarseness=2.0**-15)
    if coding == "torchao" and hasattr(slot, "qmap"):
        return _Blocks(slot.codes, slot.scale, slot.qmap, slot.block_size)
    floats: Tensor = slot
    return floats


class _Moments:
    """One slot of 8-bit state at a model's sampled positions, in float64."""

    def __init__(self, slots: Sequence[_Blocks | Tensor], model: Model) -> None:
        values, scales, self._wide_dtype = [], [], torch.float32
        for slot, picks in zip(slots, model.picks, strict=True):
            if isinstance(slot, _Blocks):
                self._blocks, table = slot, slot.table.cpu().double()
                scales.append(slot.scales.take(picks // slot.length).cpu().double())
                values.append(table[slot.codes.take(picks).cpu().long() % 256] * scales[-1])
            else:
                self._wide_dtype = slot.dtype
                values.append(slot.take(picks).cpu().double())
                scales.append(torch.full_like(values[-1], torch.nan))
        # The scale is NaN in a tensor that keeps floats.
        self.values, self._scales = torch.cat(values), torch.cat(scales)

    def require_rounded(self, name: str, expected: Expected, among: Tensor) -> None:
        """Judge the elements that `among` marks, which are those that `expected` has."""
        found, scales = self.values[among], self._scales[among]
        wide = scales.isnan()
        predictions.require_nearest(
            name, found[wide].to(self._wide_dtype), Expected(*(part[wide] for part in expected))
        )
        if wide.all():
            return
        found, scales, wanted, slack = (part[~wide] for part in (found, scales, *expected))
        levels = self._blocks.table.cpu().double().sort().values
        above = torch.searchsorted(levels, wanted / scales).clamp(1, len(levels) - 1)
        low, high = levels[above - 1] * scales, levels[above] * scales
        nearest = torch.where(wanted - low < high - wanted, low, high)
        expected = Expected(wanted, slack + self._blocks.coarseness * scales)
        predictions.require_within(name, found, expected, high - low)
        if self._blocks.is_stochastic:
            predictions.require_unbiased(name, found, expected, nearest, high - low)
        if not (found - wanted).norm() <= _LARGEST_ERROR * wanted.norm():
            raise AssertionError(f"{name}: its codes are too coarse for its values")


def _coded_slots(request: Request, optimizer: Optimizer) -> list[_Moments]:
    model, coding = request.model, request.impl.coding
    return [
        _Moments([_read_slot(coding, optimizer.state[p], key, place) for p in model.params], model)
        for place, key in enumerate(timed_slots(request.rule))
        if model.is_coded
    ]


class MuonJudge:
    """Judges Muon's matrices whole, as no element can be predicted alone.

    Every implementation of a group starts from the same values, so float64 runs once.
    """

    def __init__(self, model: Model) -> None:
        # The last of each shape is set against float64. The others would take minutes.
        last = {param.shape: index for index, param in enumerate(model.params)}
        self._model, self._judged = model, list(last.values())
        streams = model.params, model.gradient_sets[0], model.slots[0]
        self._start = [[s[i].detach().to("cpu", copy=True) for s in streams] for i in self._judged]
        self._exact = [
            exact_step("muon", weight, grad, [buffer], 2, **TIMED_MUON)[0]
            for weight, grad, buffer in self._start
        ]

    def error_of(self, step: Callable[[], object], products: str) -> float:
        model = self._model
        for index, (weight, _, buffer) in zip(self._judged, self._start, strict=True):
            model.params[index].detach().copy_(weight)
            model.slots[0][index].copy_(buffer)
        model.give_gradients(0)
        before = model.read_sample()
        step()
        self._require_every_matrix_stepped(before, model.read_sample())

        errors, dtype = [], DTYPES[products]
        for index, (old, *_), exact in zip(self._judged, self._start, self._exact, strict=True):
            miss, way = (model.params[index].detach().cpu() - exact).norm(), (exact - old).norm()
            limit = _ROUNDINGS[8 * dtype.itemsize] * roundoff(dtype) * way
            limit += roundoff(old.dtype) * exact.norm()
            if not miss <= limit:
                raise AssertionError(
                    f"the update of a {list(old.shape)} matrix is {miss / way:.1e} from float64's, "
                    f"over {limit / way:.1e}"
                )
            errors.append(float(miss / way))
        return max(errors)

    def _require_every_matrix_stepped(self, before: list[Tensor], after: list[Tensor]) -> None:
        """Judge samples of the weights, the gradients and the momentum."""
        (old, grad, buffer), (new, new_grad, new_buffer) = (
            [sample.double() for sample in samples] for samples in (before, after)
        )
        if not torch.equal(grad, new_grad):
            raise AssertionError("the step changed the gradients")
        momentum, lr = TIMED_MUON["momentum"], TIMED_MUON["lr"]
        rounding = 4 * roundoff(before[2].dtype) * (buffer.abs() + grad.abs())
        if not ((new_buffer - buffer.lerp(grad, 1 - momentum)).abs() <= rounding).all():
            raise AssertionError("the momentum is outside its error bound")
        update = (old * (1 - lr * TIMED_MUON["weight_decay"]) - new) / lr
        for index, param in enumerate(self._model.params):
            # With the usual scale, the elements of an orthogonal update have a size of 1 / root(n).
            size = (
                update[self._model.in_sample({index})].square().mean() * param[0].numel()
            ).sqrt()
            if not (_LEAST_SIZE < size < _MOST_SIZE or index in self._judged):
                raise AssertionError(f"matrix {index} moved by {size:.2g} of an orthogonal update")
