"""Sort an offloaded group into pipelines, and notice when that has to be done again.

The parameters must be ordinary real tensors without gaps. An offloaded step waits for the
gradients, cannot be captured in a CUDA graph, and does not write unscaled gradients back. Later
work on the current stream waits for the last tile, and the host does not.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hwoptim import clipping, layout
from hwoptim.kernels import FOUND_INF, GRAD, PARAM, SLOTS, STEP, GroupTensors, Scalar, Variant
from hwoptim.offload.pipeline import Pipeline
from hwoptim.scan import OPAQUE, Scan
from hwoptim.state import StateSpec


class OffloadPlan:
    """It has the methods of `hwoptim.plan.Plan`."""

    has_prepared_state = True

    def __init__(self, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> None:
        self.spec, self.unscale, self.size = spec, unscale, len(group.params)
        self._scan = Scan(group)
        self._pipelines: list[tuple[Pipeline, list[int]]] = []

    @property
    def backends(self) -> set[str]:
        return {name for pipeline, _ in self._pipelines for name in pipeline.backends}

    def can_be_captured(self, group: GroupTensors) -> bool:
        return False

    def check(self, group: GroupTensors) -> None:
        scan = self._scan
        scan.read(group)
        # The scan does not see the gradient of a subclass, which has to be refused.
        unseen = np.flatnonzero(scan.fingerprints == OPAQUE).tolist()
        refused = any(group.params[index].grad is not None for index in unseen)
        if refused or not np.array_equal(scan.fingerprints, scan.planned):
            self._pipelines = self._sort_into_pipelines(group)
            scan.read(group)
            scan.planned[:] = scan.fingerprints

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        return clipping.grad_squares((p for p in group.params if p.grad is not None), grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Scalar]) -> None:
        # The host waits for the gradients anyway, so it may as well wait for these.
        settings = list(map(float, settings))
        if settings[FOUND_INF]:
            return
        for pipeline, batch in self._pipelines:
            params = [group.params[index] for index in batch]
            counts = [group.counts[param]["step"] for param in params]
            weights, grads = list(map(_flat, params)), list(map(_flat_gradient, params))
            pipeline.run(weights, grads, self._scan.table[SLOTS:STEP, batch], counts, settings)

    def _sort_into_pipelines(self, group: GroupTensors) -> list[tuple[Pipeline, list[int]]]:
        batches: dict[tuple[torch.device, Variant], list[int]] = {}
        for index, param in enumerate(group.params):
            if param.grad is not None:
                column = _prepared_column(self.spec, group, index)
                dtypes = tuple(map(layout.element_dtype, column[:STEP]))
                variant = Variant(self.spec.rule.name, dtypes, self.unscale, "master")
                batches.setdefault((param.device, variant), []).append(index)
        pipelines = []
        for (device, variant), batch in batches.items():
            params = [group.params[index] for index in batch]
            if layout.overlapping(list(map(layout.span, params))).any():
                raise RuntimeError("Offloaded parameters must not share memory: list each once")
            pipelines.append((Pipeline(device, variant, [p.numel() for p in params]), batch))
        return pipelines


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _flat_gradient(param: Tensor) -> Tensor:
    assert param.grad is not None
    if layout.is_flat(param.grad, param.stride()):
        return _flat(param.grad)
    return _flat(torch.empty_like(param).copy_(param.grad))


def _prepared_column(spec: StateSpec, group: GroupTensors, index: int) -> list[Tensor]:
    param = group.params[index]
    strides = layout.dense_strides(param)
    if not layout.has_address(param) or param.is_complex() or not layout.is_flat(param, strides):
        raise RuntimeError(
            "Only ordinary real tensors without gaps can be offloaded: "
            "put this parameter in a group with offload=False"
        )
    spec.prepare(group, index)
    column = group.streams(index)
    if column[GRAD].dtype != column[PARAM].dtype:
        raise RuntimeError("An offloaded parameter's gradient must have the parameter's dtype")
    for key, tensor in zip(group.keys, column[SLOTS:STEP], strict=False):
        if not (layout.has_address(tensor) and layout.is_flat(tensor, strides)):
            flat = torch.empty_strided(param.shape, strides, dtype=tensor.dtype, device="cpu")
            group.state[param][key] = flat.copy_(tensor)
    return column
