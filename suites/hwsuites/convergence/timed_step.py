"""A training step to time: in the device's own arithmetic, and unwatched."""

import statistics

from hwbench.timing.clocks import synchronised_timer
from hwsuites.convergence.batches import Batch
from hwsuites.convergence.trainer import Trainer
from hwsuites.optimizer.model import state_bytes

_PHASES = ("forward", "backward", "optimizer")
_SPLIT_STEPS = 5


class TimedStep:
    """A step ends with a wait for the device, so its time is what the caller would feel."""

    def __init__(self, trainer: Trainer, *, from_the_start: bool) -> None:
        self._trainer = trainer
        self._batch: Batch = []
        # Weights that a recipe has ruined would mislead: NaNs cost less power, and a scaler skips.
        self._from_the_start = from_the_start

    def prepare(self) -> None:
        trainer = self._trainer
        trainer.products, trainer.pairs_dropout = "native", False
        if self._from_the_start:
            trainer.task.reset(trainer.model)
        self._batch = trainer.begin_step()
        synchronised_timer()

    def run(self) -> None:
        self._trainer.step(self._batch)
        synchronised_timer()

    def split(self) -> dict[str, float]:
        """Each phase's percentage of a step, from a few steps that wait after each phase."""
        steps = [self._phase_seconds() for _ in range(_SPLIT_STEPS)]
        medians = list(map(statistics.median, zip(*steps, strict=True)))
        return {f"{n}_pct": 100 * m / sum(medians) for n, m in zip(_PHASES, medians, strict=True)}

    def resident_bytes(self) -> int:
        trainer = self._trainer
        tensors = [*trainer.model.parameters(), *trainer.model.buffers()]
        return sum(tensor.nbytes for tensor in tensors) + state_bytes(trainer.optimizer)

    def _phase_seconds(self) -> list[float]:
        self.prepare()
        trainer, forward, backward = self._trainer, 0.0, 0.0
        for batch in (self._batch, *trainer.further_batches):
            start = synchronised_timer()
            loss = trainer.forward(batch)
            turn = synchronised_timer()
            trainer.backward(loss)
            end = synchronised_timer()
            forward, backward = forward + turn - start, backward + end - turn
        trainer.update()
        return [forward, backward, synchronised_timer() - end]
