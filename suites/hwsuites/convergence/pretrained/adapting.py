"""Find what a job changes in a network: the layers that get adapters, and those that stay wide."""

import copy
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hwbench.errors import InputError, describe, near_miss, quote
from hwbench.wording import first_few
from hwsuites.convergence.job import Job
from hwsuites.convergence.pretrained.locating import Kind, Pretrained, require_peft


def predicts_tokens(kind: Kind) -> bool:
    return kind in (Kind.CAUSAL, Kind.MASKED, Kind.SEQ2SEQ, Kind.MULTIMODAL, Kind.SPEECH)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D"


def every_linear_layer(network: nn.Module) -> dict[str, Any]:
    parts = network.named_modules()
    return {name: part for name, part in parts if isinstance(part, nn.Linear) or is_conv1d(part)}


def head_of(network: Any) -> set[nn.Parameter]:
    return set(network.parameters()) - set(network.base_model.parameters())


def linear_layers(network: Any) -> list[tuple[str, Any]]:
    """List all but the output layer and the routers, which are neither quantised nor adapted."""
    output = network.get_output_embeddings()
    head = head_of(network) if output is None else set()
    return [
        (name, part)
        for name, part in every_linear_layer(network).items()
        if part is not output and part.weight not in head
        if not type(part).__name__.endswith("Router")
    ]


def lora_targets(network: Any, model: Pretrained, job: Job) -> dict[str, Any]:
    """Give the arguments of peft's `LoraConfig` that choose the job's modules."""
    require_peft("--lora")
    linear = [name for name, _ in linear_layers(network)]
    if not (job.lora_targets or linear):
        raise InputError(f"{model.given} has no linear layer but its head: leave out --lora")
    names = [f".{name}" for name, _ in network.named_modules()]
    for target in job.lora_targets:
        if not any(name.endswith(f".{target}") for name in names):
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            hint = near_miss(target, {name: name for name in known})
            raise InputError(
                f"--lora-targets: {model.given} has no module {quote(target)}{hint} Its linear "
                f"layers are {first_few(known, 12)}"
            )
    if job.lora_targets:
        return {"target_modules": list(job.lora_targets)}
    # peft leaves the output layer out by itself.
    every, output = every_linear_layer(network), network.get_output_embeddings()
    others = endings([n for n in every if n not in linear and every[n] is not output], every)
    return {"target_modules": "all-linear"} | ({"exclude_modules": others} if others else {})


def endings(names: Collection[str], among: Collection[str]) -> list[str]:
    """Shorten each name to its last parts, for as long as those end none of the others."""
    others = {ending for name in {*among} - {*names} for ending in _endings_of(name)}
    shortest = (next((e for e in _endings_of(n) if e not in others), n) for n in names)
    return sorted(set(shortest))


def _endings_of(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


@contextmanager
def explaining_peft(model: Pretrained) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # peft raises errors of several types.
        cause = " ".join(describe(error).split())[:200]
        raise InputError(
            f"peft cannot add these adapters to {model.given} ({cause}). Name linear layers as "
            "the targets"
        ) from None


def require_checkpointing(network: Any, model: Pretrained) -> None:
    if not network.supports_gradient_checkpointing:
        raise InputError(f"{model.given} has no checkpointing: leave out --checkpointing")


def set_checkpointing(network: nn.Module, *, on: bool) -> None:
    """Switch the layers that have been set up for it."""
    for layer in network.modules():
        if hasattr(layer, "_gradient_checkpointing_func"):
            vars(layer)["gradient_checkpointing"] = on


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def left_in_fp32(network: nn.Module, dtype: torch.dtype) -> list[str]:
    """Name the tensors that `from_pretrained(dtype=...)` would not narrow, by their endings."""
    tensors = named_tensors(network)
    modules = ((name, part) for name, part in network.named_modules() if _is_transformers(part))
    prefix, model = next(modules, ("", None))
    if model is None:
        return []
    with torch.device("meta"):
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    own = named_tensors(twin).items()
    kept = "|".join(rule.replace("*", ".*") for rule in twin._get_dtype_plan(dtype))
    wide = {n for n, t in own if t.dtype == torch.float32 or (kept and re.search(kept, n))}
    # peft moves a layer that it adapts one level down.
    inner = {n: n.removeprefix(prefix).lstrip(".").replace(".base_layer", "") for n in tensors}
    return endings([name for name in tensors if inner[name] in wide], tensors)


def _is_transformers(module: Any) -> bool:
    return hasattr(type(module), "_get_dtype_plan")
