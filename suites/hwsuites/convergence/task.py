"""A workload on its device, with the weights and the batches that a seed gives it."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor, nn

from hwbench.accelerators import accelerator_of
from hwsuites.convergence.own import is_text_file, named_workload, text_of
from hwsuites.convergence.sizes import SIZES
from hwsuites.convergence.workload import Workload
from hwsuites.convergence.workloads.gru import gru
from hwsuites.convergence.workloads.skip_gram import skip_gram
from hwsuites.convergence.workloads.text import python_text
from hwsuites.convergence.workloads.transformer import transformer

Batch = list[Tensor]

# Without gradients, this many batches take about the memory of one.
_HELD_OUT_BATCHES_AT_ONCE = 8


@lru_cache(maxsize=1)
def load_workload(name: str, size: str) -> Workload:
    if is_text_file(name):
        return transformer(SIZES["transformer"][size], text_of(name))
    if name not in SIZES:
        return named_workload(name)
    if name.startswith("gru"):
        return gru(SIZES[name][size], nematus=name == "gru-nematus")
    build = transformer if name == "transformer" else skip_gram
    return build(SIZES[name][size], python_text(large=size == "large"))


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def cast(batch: Iterable[Tensor], dtype: torch.dtype) -> Batch:
    return [part.to(dtype) if part.is_floating_point() else part for part in batch]


class Task:
    """All the runs of one seed share it."""

    def __init__(self, workload: Workload, device: str, seed: int, steps: int | None = None):
        self.workload, self.device, self.seed = workload, torch.device(device), seed
        self.accelerator = accelerator_of(device)
        self.steps = steps or workload.steps
        self._train = [tensor.detach().to(device) for tensor in workload.train]
        self._held_out = cast((t.detach().to(device) for t in workload.held_out), torch.float32)
        torch.manual_seed(seed)
        self.untrained = workload.model().to(device, torch.float32)
        if any(map(nn.parameter.is_lazy, self.untrained.parameters())):
            raise TypeError("lazy layers have no weights to share: call the model as you build it")
        sizes = [self.steps, workload.batch_size, *map(Tensor.numel, self.untrained.parameters())]
        self.digest = digest_of([*workload.train, *workload.held_out, torch.tensor(sizes)])
        self.judge = copy.deepcopy(self.untrained).eval()

    @property
    def weight_count(self) -> int:
        return sum(map(Tensor.numel, self.untrained.parameters()))

    def new_model(self, dtype: torch.dtype) -> nn.Module:
        return copy.deepcopy(self.untrained).to(dtype).train()

    def reset(self, model: nn.Module) -> None:
        for own, first in zip(model.parameters(), self.untrained.parameters(), strict=True):
            own.data.copy_(first)

    def batches(self, dtype: torch.dtype) -> Iterator[Batch]:
        """Without end, and the same for every run and device."""
        generator = torch.Generator().manual_seed(self.seed)
        count, size = len(self._train[0]), self.workload.batch_size
        while True:
            rows = torch.randint(count, (size,), generator=generator).to(self.device)
            yield cast((tensor[rows] for tensor in self._train), dtype)

    def held_out_loss(self, model: nn.Module) -> float:
        return sum(map(float, self.held_out_losses(model)))

    @torch.no_grad()
    def held_out_losses(self, model: nn.Module) -> list[Tensor]:
        """Each chunk's part, in fp32: a loss in bf16 has too few digits to be compared."""
        self.judge.load_state_dict(model.state_dict())
        size, count = _HELD_OUT_BATCHES_AT_ONCE * self.workload.batch_size, len(self._held_out[0])
        chunks = zip(*(tensor.split(size) for tensor in self._held_out), strict=True)
        # A loss that draws random numbers gets the same each time, and leaves training's alone.
        with self.accelerator.forked_rng():
            torch.manual_seed(self.seed)
            return [self.workload.loss(self.judge, *c) * (len(c[0]) / count) for c in chunks]
