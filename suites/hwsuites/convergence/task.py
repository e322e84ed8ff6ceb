"""A workload on its device, with the weights and the batches that a seed gives it."""

import copy
import gc
import hashlib
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from hwbench.accelerators import accelerator_of
from hwbench.device_kinds import HOST
from hwbench.running.switches import seed_generators
from hwbench.store.schema import Axes
from hwsuites.convergence.axes import SIZES
from hwsuites.convergence.batches import Batch, cast, rows_in
from hwsuites.convergence.job import is_fine_tuning, is_text_file, text_of
from hwsuites.convergence.pretrained.adapting import left_in_fp32, named_tensors
from hwsuites.convergence.pretrained.fine_tuning import workload_named
from hwsuites.convergence.recipes import Configuration
from hwsuites.convergence.set_up import Loop, chunking
from hwsuites.convergence.workload import FineTuning, Workload, named_workload
from hwsuites.convergence.workloads.gru import gru
from hwsuites.convergence.workloads.text import python_text, skip_gram, transformer

_RATES_HASHED = 100
_NEWEST_JOB: dict[tuple[int, str, int, int], "Task"] = {}
_OF_THE_MODEL = ("lora_config", "quantize", "checkpointing", "chunked_loss")


@lru_cache(maxsize=1)
def load_workload(name: str, size: str) -> Workload:
    if is_fine_tuning(name):
        return workload_named(name)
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
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def task_named(name: str, size: str, device: str, seed: int, steps: int | None) -> "Task":
    """Make a workload's task. A job's trial, screening and first seed load its model once."""
    workload = load_workload(name, size)
    key = id(workload), device, seed, steps or workload.steps
    if key not in _NEWEST_JOB:
        # First, as a host may have room for only one.
        _NEWEST_JOB.clear()
        if not isinstance(workload, FineTuning):
            return Task(workload, device, seed, steps)
        gc.collect()
        _NEWEST_JOB[key] = Task(workload, device, seed, steps)
    return _NEWEST_JOB[key]


class Task:
    """All the runs of one seed share it."""

    def __init__(self, workload: Workload, device: str, seed: int, steps: int | None = None):
        self.workload, self.device, self.seed = workload, torch.device(device), seed
        self.accelerator = accelerator_of(device)
        self.steps = steps or workload.steps
        self.is_fine_tuning = isinstance(workload, FineTuning)
        train, held_out = workload._sources
        self._train = train.on(device)
        # A Dataset may draw random numbers.
        seed_generators(0)
        # A language model's logits take more memory than all that its backward pass keeps.
        self._held_out = held_out.on(device).whole(workload.batch_size, singly=self.is_fine_tuning)
        data = [*train.hashed(workload.batch_size), *held_out.hashed(workload.batch_size)]
        torch.manual_seed(seed)
        # A pretrained model's spare copy leaves the card's memory to the run.
        self.untrained = workload.model().to(HOST if self.is_fine_tuning else device, torch.float32)
        if any(map(nn.parameter.is_lazy, self.untrained.parameters())):
            raise TypeError("lazy layers have no weights to share: call the model as you build it")
        sizes = [self.steps, workload.batch_size, *map(Tensor.numel, self.untrained.parameters())]
        self.digest = digest_of([*data, torch.tensor(sizes), *self._settings()])
        # Where a scaler's warm-up has ended below its usual start, so that a replay begins there.
        self.loss_scales: dict[Configuration, float] = {}
        # The untrained model's held-out loss, by the formats of its trained and frozen weights.
        self.first_losses: dict[tuple[str, str], float] = {}
        self.left_in_fp32 = cache(partial(left_in_fp32, self.untrained))

    def _settings(self) -> list[Tensor]:
        """Those of the workload that make it another job. Without any, a digest is as it was."""
        workload = self.workload
        given: list[object] = [workload.accumulation, workload.max_grad_norm, workload.weight_decay]
        if workload.schedule:
            some = range(0, self.steps, max(1, self.steps // _RATES_HASHED))
            given += [float(workload.schedule(step)) for step in some]
        for group in self.param_groups(self.untrained) if workload.param_groups else ():
            given.append(group | {"params": [tuple(param.shape) for param in group["params"]]})
        if isinstance(workload, FineTuning):
            given.append(workload.facts.get("checkpoint"))
            given += [workload.facts[name] for name in _OF_THE_MODEL if name in workload.facts]
        return [] if given == [1, None, None] else [torch.tensor(list(ascii(given).encode()))]

    @property
    def weight_count(self) -> int:
        own = sum(map(Tensor.numel, self.untrained.parameters()))
        return self.workload.weights if isinstance(self.workload, FineTuning) else own

    @property
    def facts(self) -> Axes:
        return {**self.workload.facts} if isinstance(self.workload, FineTuning) else {}

    @property
    def has_3d_weights(self) -> bool:
        """Whether it has convolutions or stacks of experts."""
        return any(param.ndim > 2 for param in self.untrained.parameters())

    @property
    def is_built_in(self) -> bool:
        return type(self.untrained).__module__.startswith("hwsuites.")

    @cached_property
    def _judge(self) -> nn.Module:
        return self.new_model(torch.float32).eval()

    def new_model(self, dtype: torch.dtype) -> nn.Module:
        return self.copy().to(self.device, dtype)

    def copy(self) -> nn.Module:
        """Copy the untrained model where it lies. A pretrained one's frozen weights are shared."""
        shared = {
            id(weight): nn.Parameter(weight.data, requires_grad=False)
            for weight in self.untrained.parameters()
            if self.is_fine_tuning and type(weight) is nn.Parameter and not weight.requires_grad
        }
        return copy.deepcopy(self.untrained, shared).train()

    def judge_of(self, model: nn.Module) -> nn.Module:
        """Give a model with these weights in plain fp32, and in eval mode."""
        if not self.is_fine_tuning:
            self._judge.load_state_dict(model.state_dict())
            return self._judge
        # It takes memory only for the weights that are narrow, and only while it is used.
        theirs, wide = named_tensors(model), {}
        for name, own in named_tensors(self.untrained).items():
            tensor = theirs[name]
            if tensor.is_floating_point():
                is_a_weight, tensor = isinstance(own, nn.Parameter), tensor.detach().float()
                tensor = nn.Parameter(tensor, requires_grad=False) if is_a_weight else tensor
            wide[id(own)] = tensor
        judge = copy.deepcopy(self.untrained, wide).eval()
        for layer in judge.modules():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                # In eval mode bitsandbytes would repack the weights, for a kernel in bf16.
                vars(layer)["support_avx512bf16_for_cpu"] = False
        chunking(Loop.of(self.facts)).apply(model=judge)
        return judge

    def reset(self, model: nn.Module) -> None:
        for param, first in zip(model.parameters(), self.untrained.parameters(), strict=True):
            param.data.copy_(first)

    def param_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The workload's own, each with its parameters in a list."""
        assert self.workload.param_groups
        groups = list(self.workload.param_groups(model))
        if not (groups and all(isinstance(g, dict) and "params" in g for g in groups)):
            raise TypeError('param_groups must return dicts, such as [{"params": ..., "lr": ...}]')
        listed = ([p] if isinstance(p := g["params"], Tensor) else list(p) for g in groups)
        return [g | {"params": params} for g, params in zip(groups, listed, strict=True)]

    def batches(self, dtype: torch.dtype) -> Iterator[Batch]:
        """Without end, and the same for every run and device."""
        drawn = self._train.batches(self.workload.batch_size, self.seed)
        return (cast(batch, self.device, dtype) for batch in drawn)

    def held_out_loss(self, model: nn.Module) -> float:
        return sum(map(float, self.held_out_losses(self.judge_of(model))))

    @torch.no_grad()
    def held_out_losses(self, judge: nn.Module) -> list[Tensor]:
        """Each chunk's part, in fp32: a loss in bf16 has too few digits to be compared."""
        count = sum(map(rows_in, self._held_out))
        chunks = (cast(chunk, self.device, torch.float32) for chunk in self._held_out)
        # A loss that draws random numbers gets the same each time, and leaves training's alone.
        with self.accelerator.forked_rng():
            torch.manual_seed(self.seed)
            return [(rows_in(c) / count) * self.workload.loss(judge, *c) for c in chunks]
