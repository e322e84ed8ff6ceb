"""What fused optimizers share: options, plans, GradScaler, clipping and checkpoints."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hwoptim import capture, checkpoints, clipping, noise, options
from hwoptim.offload.plan import OffloadedStep, OffloadPlan
from hwoptim.plan import Plan, PlannedStep
from hwoptim.rule import GroupTensors, Kind
from hwoptim.settings import Scalar, StepSettings
from hwoptim.state import StateSpec

Group = dict[str, Any]


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule, its moments and its settings."""

    _rule: ClassVar[str]
    # Options that torch lacks. A group holds one only if it differs from its default here, so
    # that tools which match checkpoints key by key, as torch.distributed's do, see torch's keys.
    _own_defaults: ClassVar[Group] = options.DEFAULTS

    _warned_of_fp16_state = False
    _told_to_unscale: bool | None = None
    _shards: clipping.Shards | None = None

    def __init__(self, own_options: Group, /, *args: Any, **kwargs: Any) -> None:
        self._plans: dict[int, Plan | OffloadPlan] = {}
        self._chosen = {k: v for k, v in own_options.items() if v != self._own_defaults[k]}
        self._shards = clipping.shards_of_the_caller()
        super().__init__(*args, **kwargs)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler leaves the unscaling and the skip to `step`, and never waits.

        Trainers then refuse to clip, or miss a skipped step, so it is off as in torch unless it is
        asked for or needed: GradScaler itself refuses to unscale fp16 gradients.
        """
        if self._told_to_unscale is not None:
            return self._told_to_unscale
        return bool(self.defaults.get("fused")) or any(
            group.get("capturable")
            or any(self._option(group, name) != usual for name, usual in options.DEFAULTS.items())
            or any(param.dtype == torch.float16 for param in group["params"])
            for group in self.param_groups
        )

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self._told_to_unscale = value

    def _option(self, group: Group, name: str) -> Any:
        return group.get(name, self.defaults.get(name, self._own_defaults[name]))

    def _moment_keys(self, group: Group) -> Sequence[str]:
        raise NotImplementedError

    def _settings(self, group: Group) -> Sequence[Scalar]:
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        options.check(partial(self._option, group))

    def _spec(self, group: Group) -> StateSpec:
        offload = bool(self._option(group, "offload"))
        return StateSpec(
            self._moment_keys(group),
            self._option(group, "state_dtype"),
            "master" if offload else self._option(group, "weight_update"),
            offload,
            bool(group.get("capturable")),
        )

    def add_param_group(self, param_group: Group) -> None:
        # torch's constructor makes `defaults` from its own arguments, and then comes here.
        self.defaults.update(vars(self).pop("_chosen", {}))
        if isinstance(param_group, dict):
            self._check_options(param_group)
        super().add_param_group(param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        with torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
            self._step_groups(self.param_groups)
        return loss

    def _step_groups(self, groups: list[Group]) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scaling = StepSettings(
            0.0 if found_inf is None else found_inf, 1.0 if grad_scale is None else grad_scale
        )
        own_settings = list(map(self._settings, groups))
        steps = [
            self._bind(index, group, own_settings[index], unscale=grad_scale is not None)
            for index, group in enumerate(groups)
        ]
        factors = self._grad_factors(steps, scaling.grad_scale)
        for index, (group, step) in enumerate(zip(groups, steps, strict=True)):
            key = noise.group_key(self._option(group, "seed") or 0, index)
            common = scaling._replace(noise_key=key, grad_factor=factors[index])
            step.run((*common, *own_settings[index]))

    def _bind(
        self, index: int, group: Group, settings: Sequence[Scalar], *, unscale: bool
    ) -> PlannedStep | OffloadedStep:
        self._check_options(group)
        spec, params = self._spec(group), group["params"]
        tensors = GroupTensors(
            params if isinstance(params, list) else list(params),
            self.state,
            [*spec.keys, "step"],
            partial(self._prepare_state, spec),
        )
        if capturing := capture.is_capturing():
            capture.require_replayable(spec, tensors, settings)
        # Nothing that records torch's operations sees a write through a raw address.
        traced = torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0
        recorded = bool(traced or torch.is_grad_enabled())
        if spec.offload and recorded:
            raise RuntimeError("An offloaded step cannot be traced or differentiated")

        kind = Kind(self._rule, spec.weight_update, unscale, not recorded, spec.offload)
        plan = self._plans.get(index)
        step = (
            plan.bind(kind, tensors) if plan and (not capturing or plan.can_be_captured()) else None
        )
        if step is None:
            # A new launch allocates and compiles, which a capture forbids.
            kind = kind._replace(fuse=kind.fuse and not capturing)
            plan = self._plans[index] = (OffloadPlan if spec.offload else Plan)(kind, tensors)
            step = plan.bind(kind, tensors)
        assert step is not None
        return step

    def _grad_factors(
        self, steps: Sequence[PlannedStep | OffloadedStep], grad_scale: Scalar
    ) -> list[Scalar]:
        factors: list[Scalar] = []
        norm = None
        for group in self.param_groups:
            factors.append(-1.0 if group.get("maximize") else 1.0)
            if (limit := self._option(group, "max_grad_norm")) is not None:
                if norm is None:
                    squares = (part for step in steps for part in step.grad_squares(grad_scale))
                    clipping.require_whole_gradients(self.param_groups)
                    norm = clipping.total_norm(squares, self._shards)
                factors[-1] *= clipping.clip_factor(norm, limit)
        return factors

    def _prepare_state(self, spec: StateSpec, param: Tensor) -> None:
        assert param.grad is not None
        if param.grad.layout != torch.strided:
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients: "
                "use torch.optim.SparseAdam or hwoptim.RowwiseAdagrad, or make the gradient dense"
            )
        if spec.moments[0] not in self.state[param]:
            self._warn_of_fp16_state(spec.dtype_of(spec.moments[0], param))
        spec.prepare(self.state[param], param)

    def _warn_of_fp16_state(self, dtype: torch.dtype) -> None:
        if dtype == torch.float16 and not self._warned_of_fp16_state:
            self._warned_of_fp16_state = True
            warnings.warn(
                "Optimizer state in fp16 underflows for small gradients, and training can diverge "
                "without a NaN. Pass state_dtype=torch.float32.",
                stacklevel=2,
            )

    def state_dict(self) -> dict[str, Any]:
        def note_dtypes(_: Any, checkpoint: dict[str, Any]) -> None:
            checkpoint["param_groups"] = [
                checkpoints.saved_group(saved, has_other_dtypes=self._has_other_dtypes(group))
                for saved, group in zip(checkpoint["param_groups"], self.param_groups, strict=True)
            ]

        with self.register_state_dict_post_hook(note_dtypes, prepend=True):
            return super().state_dict()

    def _has_other_dtypes(self, group: Group) -> bool:
        spec = self._spec(group)
        return any(
            value.dtype != spec.dtype_of(key, param)
            for param in group["params"]
            for key, value in self.state.get(param, {}).items()
            if key in spec.moments and isinstance(value, Tensor)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours or of torch's. Options that it lacks keep their values."""
        held_back: list[tuple[Tensor, StateSpec, str, Tensor, bool]] = []

        def take_own_parts(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            """torch's loader would move every tensor to its parameter's dtype and device."""
            groups = list(checkpoint["param_groups"])
            states = {key: dict(state) for key, state in checkpoint["state"].items()}
            for index, group in enumerate(self.param_groups[: len(groups)]):
                own = {key: group[key] for key in self._own_defaults if key in group}
                merged, as_saved = checkpoints.loaded_group(groups[index], own)
                groups[index] = merged
                self._check_options(merged)
                spec = self._spec(merged)
                for param, key in zip(group["params"], merged["params"], strict=False):
                    state = states.get(key, {})
                    held_back.extend(
                        (param, spec, n, state.pop(n), as_saved) for n in spec.keys if n in state
                    )
            return checkpoint | {"param_groups": groups, "state": states}

        def restore(_: Any) -> None:
            for param, spec, name, value, as_saved in held_back:
                dtype = value.dtype if as_saved else spec.dtype_of(name, param)
                if name in spec.moments:
                    self._warn_of_fp16_state(dtype)
                self.state[param][name] = value.to(spec.device_of(param), dtype)

        # As hooks, these see the checkpoint after the user's own hooks, and finish before theirs.
        with (
            self.register_load_state_dict_pre_hook(take_own_parts),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}


def backends_used(optimizer: FusedOptimizer) -> list[str]:
    """The back ends that served the last step."""
    return sorted({name for plan in optimizer._plans.values() for name in plan.backends})
