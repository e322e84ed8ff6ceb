"""One rank of `sharded_step`. It takes orders from its input, and answers each with one line."""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import hwoptim
from hwoptim.base import backends_used
from hwsuites.floats import DTYPES
from hwsuites.optimizer.checks import check_first_steps
from hwsuites.optimizer.model import Model
from hwsuites.optimizer.shapes import shapes_of
from hwsuites.rule_settings import STEPPING

_OPTIONS = STEPPING["adamw"].timed


def _own_rows(rows: int, ranks: int, rank: int) -> int:
    most = -(-rows // ranks)
    return max(0, min(most, rows - rank * most))


class Rank:
    """Every `impl` steps the same weights and gradients, which are cut as FSDP2 cuts them."""

    def __init__(self, shapes: str, dtype: str, ranks: int, rank: int) -> None:
        self._mesh = init_device_mesh("cpu", (ranks,))
        self._wholes = [torch.empty(shape, device="meta") for shape in shapes_of(shapes)]
        own = [(_own_rows(len(w), ranks, rank), *w.shape[1:]) for w in self._wholes]
        self._model = Model(own, (DTYPES[dtype], DTYPES[dtype]), "cpu", seed=rank)
        # Each optimizer makes moments of its own, so the model's can go.
        for slot in self._model.slots:
            slot.clear()
        self._optimizers: dict[str, Any] = {}

    def _spread(self, shards: list[Any]) -> list[Tensor]:
        return [
            DTensor.from_local(
                own.detach(), self._mesh, [Shard(0)], shape=w.shape, stride=w.stride()
            )
            for own, w in zip(shards, self._wholes, strict=True)
        ]

    def check(self, impl: str) -> dict[str, Any]:
        """Make the optimizer, and judge its first steps on this rank's shards."""
        model = self._model
        tensors: list[list[Any]] = [model.params, *model.gradient_sets]
        if impl != "hwoptim-local":
            tensors = list(map(self._spread, tensors))
        params = [torch.nn.Parameter(tensor.detach()) for tensor in tensors[0]]
        optimizer: Any
        if impl == "torch-fused":
            optimizer = torch.optim.AdamW(params, fused=True, **_OPTIONS)
        else:
            optimizer = hwoptim.AdamW(
                params, **_OPTIONS, weight_update="nearest", state_dtype=params[0].dtype
            )
        self._optimizers[impl] = optimizer

        def step(which: int) -> None:
            for param, grad in zip(params, tensors[1 + which], strict=True):
                param.grad = grad
            optimizer.step()

        try:
            errors = check_first_steps(step, model, "adamw", _OPTIONS)
        except AssertionError as error:
            return {"fault": str(error)}
        backend = "torch" if impl == "torch-fused" else " + ".join(backends_used(optimizer))
        return errors | {"fault": "", "backend": backend}

    def step(self, impl: str) -> None:
        self._optimizers[impl].step()


def main(store: str, shapes: str, dtype: str, ranks: int, rank: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    own = Rank(shapes, dtype, ranks, rank)
    for action, impl in map(str.split, sys.stdin):
        print(json.dumps({"check": own.check, "step": own.step}[action](impl)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], *map(int, sys.argv[4:]))
