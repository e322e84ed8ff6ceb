"""A whole training step of realistic width. A toy model's step is mostly Python and hides speed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from hwbench.planning.protocol import Case, Timed
from hwsuites.convergence.axes import NETWORKS, Network
from hwsuites.convergence.batches import Batch
from hwsuites.convergence.cases import require_support
from hwsuites.convergence.recipes import Configuration
from hwsuites.convergence.task import Task
from hwsuites.convergence.trainer import TimedStep, Trainer, emulates_fp8, set_switches
from hwsuites.convergence.workload import LEAST_STEPS, Workload
from hwsuites.convergence.workloads.text import LanguageModel, next_byte
from hwsuites.floats import DTYPES

# A gradient may be this many roundings of its products' format from float64's, times the root of
# the depth. A sound step is about 10 off in fp32 and 2 in bf16.
_ROUNDINGS = 30


def wide_step(case: Case, configuration: Configuration) -> Timed:
    require_support(configuration, case.device)
    network = NETWORKS[case["network"]]
    task = case.shared("task", lambda: Task(_workload(network), case.device, case.seed))
    # One sequence is enough for the check, and float64 is slow on most devices.
    sequence = [part[:1] for part in next(task.batches(torch.float32))]
    exact = case.shared("gradient", partial(_exact_gradient, task, sequence))
    if emulates_fp8(configuration, case.device):
        raise NotImplementedError("this device has no fp8 arithmetic, and so no fp8 speed")
    trainer = Trainer(task, configuration)
    set_switches(configuration.mode, task.device, configuration.parts)
    step = TimedStep(trainer, from_the_start=True)

    def check() -> dict[str, float]:
        step.prepare()
        with _gradients_kept(trainer):
            trainer.backward(trainer.forward(sequence))
        error, limit = _gradient_error(trainer, exact), _limit(configuration, network)
        assert error <= limit, f"its gradient is {error:.1e} from float64's, over {limit:.1e}"
        trainer.optimizer.zero_grad()
        before = [weight.detach().clone() for weight in trainer.params.values()]
        step.run()
        # A scaler that skipped the update would make the step look fast.
        assert not all(map(torch.equal, trainer.params.values(), before)), "no weight moved"
        return {"gradient_error": error, "resident_bytes": step.resident_bytes()}

    return Timed(
        run=step.run,
        before=step.prepare,
        check=check,
        counts={"tokens": network.tokens},
        details={"weights": task.weight_count, "layers": network.layers, "width": network.width},
    )


@contextmanager
def _gradients_kept(trainer: Trainer) -> Iterator[None]:
    releasing = [
        group for group in trainer.optimizer.param_groups if group.get("release_gradients")
    ]
    for group in releasing:
        group["release_gradients"] = False
    yield
    for group in releasing:
        group["release_gradients"] = True


def _workload(network: Network) -> Workload:
    """Random bytes, because the text has no bearing on the time."""
    shape, generator = (network.batch, network.length + 1), torch.Generator().manual_seed(0)
    windows = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return Workload(
        model=partial(LanguageModel, network.width, network.layers, network.length, sdpa=True),
        loss=next_byte,
        train=[windows],
        held_out=[windows],
        batch_size=network.batch,
        steps=LEAST_STEPS,
        lr=1.0,
    )


def _exact_gradient(task: Task, batch: Batch) -> list[Tensor]:
    model = task.new_model(torch.float64)
    return list(torch.autograd.grad(next_byte(model, *batch), list(model.parameters())))


def _gradient_error(trainer: Trainer, exact: list[Tensor]) -> float:
    scale = trainer.scaler.get_scale()
    found = (weight.grad for weight in trainer.params.values())
    misses = [
        (true if gradient is None else gradient.double() / scale - true).norm()
        for gradient, true in zip(found, exact, strict=True)
    ]
    return float(torch.stack(misses).norm() / torch.stack([true.norm() for true in exact]).norm())


def _limit(configuration: Configuration, network: Network) -> float:
    # TF32 has fp16's digits.
    products = "fp16" if configuration.mode == "tf32" else configuration.parts.products
    rounding = (
        torch.finfo(torch.float8_e4m3fn if configuration.parts.fp8 else DTYPES[products]).eps / 2
    )
    if configuration.mode == "16-bit-accumulation":
        rounding *= math.sqrt(network.width) / 4
    return min(0.3, _ROUNDINGS * rounding * math.sqrt(network.layers))
