"""Step DTensors, such as FSDP2's, through the ordinary tensors that hold this rank's shards.

The optimizer's state stays made of DTensors, which is what checkpoints need.
"""

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hwoptim import codes
from hwoptim.kernels import GroupTensors, Scalar
from hwoptim.scan import DTensors, offset_of
from hwoptim.state import StateSpec

# Far above any parameter's place in a group, so that no two shards draw the same random numbers.
_PLACES_PER_SHARD = 1 << 20


def _dtensor() -> Any:
    """torch's class. Importing it takes a second, and no tensor is one until someone has."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, even a replicated one."""
    return isinstance(tensor, _dtensor())


def local_of(value: Any) -> Any:
    """This rank's shard of a DTensor. Anything else stands for itself."""
    return getattr(value, "_local_tensor", value)


def spread_like(whole: Any, local: Tensor) -> Tensor:
    """The DTensor of such shards. Unlike `from_local`, it leaves them on their device."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(whole.shape, whole.stride(), local.dtype)
    spec = DTensorSpec(whole.device_mesh, whole.placements, meta)
    spread: Tensor = _dtensor()(local, spec, requires_grad=False)
    return spread


def local_like(whole: Any, tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, when it is cut as `whole` is."""
    local: Tensor = tensor.redistribute(placements=whole.placements).to_local()
    return local


def gathered(local: Tensor, whole: Any) -> Tensor:
    spread: Any = spread_like(whole, local.to(whole.device_mesh.device_type).contiguous())
    full: Tensor = spread.full_tensor()
    return full.to(local.device)


def local_part(full: Tensor, whole: Any) -> Tensor:
    """This rank's shard of a tensor that every rank holds in full."""
    from torch.distributed.tensor import distribute_tensor

    spread = distribute_tensor(full, whole.device_mesh, whole.placements, src_data_rank=None)
    return spread.to_local()


def await_gradient(param: Any) -> None:
    """Wait for its copy. Under CPUOffloadPolicy, torch 2.11 calls hooks before that has ended."""
    if is_sharded(param) and param._local_tensor.device.type != param.device_mesh.device_type:
        torch.get_device_module(param.device_mesh.device_type).current_stream().synchronize()


def plan_for(kind: Any, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> Any:
    # Autograd cannot follow a write to a shard, and offloading refuses a DTensor itself.
    if any(map(is_sharded, group.params)) and not (spec.offload or torch.is_grad_enabled()):
        return ShardedPlan(kind, spec, group, unscale=unscale)
    return kind(spec, group, unscale=unscale)


class ShardedPlan:
    """Steps a group by a plan of `kind` for each way of sharding, and has a plan's methods."""

    def __init__(self, kind: Any, spec: StateSpec, group: GroupTensors, *, unscale: bool) -> None:
        self.spec, self.made_for = spec, (kind, spec, unscale, len(group.params))
        self._make_plan = partial(kind, spec, unscale=unscale)
        self._parts: list[_ShardedPart] = []

    @property
    def backends(self) -> set[str]:
        return {name for part in self._parts for name in part.plan.backends}

    @property
    def has_prepared_state(self) -> bool:
        return any(part.plan.has_prepared_state for part in self._parts)

    def can_be_captured(self, group: GroupTensors) -> bool:
        parts = self._parts
        return bool(parts) and all(
            part.plan.can_be_captured(part.localised(group)) for part in parts
        )

    def check(self, group: GroupTensors) -> None:
        unsettled = [part for part in self._parts if not part.is_as_planned(group)]
        if not self._parts or any(part.is_cut_anew(group) for part in unsettled):
            splits: defaultdict[_Split | None, list[int]] = defaultdict(list)
            for index, param in enumerate(group.params):
                splits[_split_of(param)].append(index)
            unsettled = self._parts = [
                _ShardedPart(group, indices, split, self._make_plan)
                for split, indices in splits.items()
            ]
        for part in unsettled:
            part.check(group)

    def grad_squares(self, group: GroupTensors, grad_scale: Scalar) -> Iterator[Scalar]:
        for part in self._parts:
            yield from part.grad_squares(grad_scale)

    def run(self, group: GroupTensors, settings: Sequence[Scalar]) -> None:
        for part in self._parts:
            part.run(settings)


class _Split(NamedTuple):
    mesh: Any
    # Those dimensions of the mesh along which ranks hold different shards.
    dims: tuple[int, ...]

    @property
    def shard_number(self) -> int:
        """Number this rank's shard. Replicas of a shard have the same, and so stay equal."""
        number, coordinates = 0, self.mesh.get_coordinate()
        for dim in self.dims if coordinates else ():
            number = number * self.mesh.size(dim) + coordinates[dim]
        return number


def _split_of(param: Any) -> _Split | None:
    """How it is sharded. None for what is stepped as it is: an ordinary tensor or a pending sum."""
    if not is_sharded(param) or any(each.is_partial() for each in param.placements):
        return None
    dims = (dim for dim, each in enumerate(param.placements) if not each.is_replicate())
    return _Split(param.device_mesh, tuple(dims))


class _ShardedPart:
    """The parameters that are split alike. It holds their shards only while it steps them."""

    def __init__(
        self,
        group: GroupTensors,
        indices: list[int],
        split: _Split | None,
        make_plan: Callable[[GroupTensors], Any],
    ) -> None:
        self._indices, self._split = indices, split
        offset = split.shard_number * _PLACES_PER_SHARD if split else 0
        self._positions = [group.position(index) + offset for index in indices]
        self._nothing = self._local = GroupTensors([], {}, {}, group.keys)
        wholes = self._wholes(group)
        self.plan = make_plan(self._nothing._replace(params=wholes))
        self._specs = _specs_of(wholes)
        self._dtensors = _to_scan_through(wholes, self._specs) if split else None
        # The DTensors that have a gradient, and the shards that were given one, in this step.
        self._due: list[Tensor] = []
        self._shards: list[Tensor] = []

    def _wholes(self, group: GroupTensors) -> list[Any]:
        params = group.params
        return params if len(params) == len(self._indices) else [params[i] for i in self._indices]

    def is_cut_anew(self, group: GroupTensors) -> bool:
        return any(map(operator.is_not, _specs_of(self._wholes(group)), self._specs))

    def localised(self, group: GroupTensors) -> GroupTensors:
        """Give each shard its own part of the gradient and the state, until `run` has ended."""
        wholes = self._wholes(group)
        if self._split is None:
            self._local = group._replace(params=wholes, positions=self._positions)
            return self._local
        params, kind = [whole._local_tensor for whole in wholes], _dtensor()
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for param, whole in zip(params, wholes, strict=True):
            _attach_gradient(whole, param)
            if kept := group.state.get(whole):
                state[param] = {
                    k: v._local_tensor if type(v) is kind else v for k, v in kept.items()
                }
        self._shards, self._due = params, [whole for whole in wholes if whole.grad is not None]
        counts: dict[Tensor, Any] = state
        if group.counts is not group.state:
            counts = dict(zip(params, map(group.counts.__getitem__, wholes), strict=True))
        self._local = GroupTensors(params, state, counts, group.keys, self._positions, wholes)
        return self._local

    def is_as_planned(self, group: GroupTensors) -> bool:
        """Try a scan in the place of `check`, which costs several times a small update."""
        if self._dtensors is None:
            return False
        wholes = GroupTensors(self._wholes(group), *group[1:])
        return bool(self.plan.check_through(wholes, self._dtensors))

    def check(self, group: GroupTensors) -> None:
        self.plan.check(local := self.localised(group))
        if self._split and self.plan.has_prepared_state:
            for param, whole in zip(local.params, local.wholes, strict=True):
                if param in local.state:
                    _publish(local.state[param], group.state[whole], whole, self.plan.spec)

    def grad_squares(self, grad_scale: Scalar) -> Iterator[Scalar]:
        squares = self.plan.grad_squares(self._local, grad_scale)
        if not (self._split and self._split.dims and self._split.mesh.get_coordinate()):
            yield from squares
            return
        mesh, dims = self._split
        # In one dtype on all ranks, even on one that has nothing to add.
        total = torch.zeros((), dtype=torch.float64, device=mesh.device_type)
        for part in squares:
            total += part
        for dim in dims:
            torch.distributed.all_reduce(total, group=mesh.get_group(dim))
        yield total

    def run(self, settings: Sequence[Scalar]) -> None:
        local, self._local = self._local, self._nothing
        self.plan.run(local, settings)
        if self._due:
            # A DTensor has a version of its own, and is what autograd saves.
            torch.autograd.graph.increment_version(self._due)
        for param in self._shards:
            param.grad = None
        self._due, self._shards = [], []


def _specs_of(params: list[Any]) -> list[Any]:
    return [getattr(param, "_spec", None) for param in params]


def _to_scan_through(wholes: list[Any], specs: list[Any]) -> DTensors | None:
    """None if a DTensor's shard and spec do not lie in its own object."""
    kind, first = _dtensor(), wholes[0]
    shard_slot, spec_slot = (
        offset_of(item, id(first), kind.__basicsize__) for item in (first._local_tensor, specs[0])
    )
    if shard_slot is None or spec_slot is None:
        return None
    return DTensors(kind, shard_slot, spec_slot, specs, [spec.placements for spec in specs])


def _attach_gradient(whole: Any, param: Any) -> None:
    if (grad := whole.grad) is not None:
        if grad._spec.placements != whole._spec.placements:
            # Tensor parallelism leaves a replicated weight's gradient as a sum to be taken.
            grad = grad.redistribute(placements=whole.placements)
        grad = grad._local_tensor
        if grad.dtype is not param.dtype:
            param.grad_dtype = None
    param.grad = grad


def _publish(local: dict[str, Any], state: dict[str, Any], whole: Tensor, spec: StateSpec) -> None:
    """Carry over what a plan has made, replaced or dropped. Scales are this rank's own affair."""
    keys = set(spec.keys) - {codes.keys_of(slot).scales for slot in spec.slots}
    for key in state.keys() - local.keys():
        del state[key]
    for key, value in local.items():
        if local_of(state.get(key)) is not value:
            state[key] = spread_like(whole, value) if key in keys else value
