"""What fused optimizers share: state, plans, GradScaler and checkpoints."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hwoptim import layout
from hwoptim.plan import Plan
from hwoptim.rule import GroupTensors, Rule, Scalar

Group = dict[str, Any]

_STATE_DTYPES = (None, torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SPELT_DTYPES = {str(dtype): dtype for dtype in _STATE_DTYPES}


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule, its state tensors and its settings."""

    _rule: ClassVar[Rule]
    # Options that torch lacks. A group holds one only if it differs from its default here, so
    # that tools which match checkpoints key by key, as torch.distributed's do, see torch's keys.
    _own_defaults: ClassVar[Group] = {"state_dtype": None}

    # GradScaler then hands over `grad_scale` and `found_inf` instead of waiting for the device.
    _step_supports_amp_scaling = True
    _warned_of_fp16_state = False

    def __init__(self, own_options: Group, /, *args: Any, **kwargs: Any) -> None:
        self._plans: dict[int, Plan] = {}
        self._chosen = {k: v for k, v in own_options.items() if v != self._own_defaults[k]}
        super().__init__(*args, **kwargs)

    def _option(self, group: Group, name: str) -> Any:
        return group.get(name, self.defaults.get(name, self._own_defaults[name]))

    def _state_keys(self, group: Group) -> Sequence[str]:
        raise NotImplementedError

    def _settings(self, group: Group, found_inf: Scalar, grad_scale: Scalar) -> Sequence[Scalar]:
        raise NotImplementedError

    def _check_options(self, group: Group) -> None:
        if (dtype := self._option(group, "state_dtype")) not in _STATE_DTYPES:
            choices = ", ".join(map(str, _STATE_DTYPES))
            raise ValueError(f"Invalid state_dtype {dtype!r}: use one of {choices}")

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

        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing and not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError("To capture step() in a CUDA graph, pass capturable=True")
        differentiable = bool(self.defaults["differentiable"])
        # Nothing that records torch's operations sees a write through a raw address, and a CUDA
        # graph would replay the upload of a table that has since been freed.
        traced = torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0
        with torch.set_grad_enabled(differentiable):
            for index, group in enumerate(self.param_groups):
                self._step_group(index, group, fuse=not (differentiable or traced or capturing))
        return loss

    def _step_group(self, index: int, group: Group, *, fuse: bool) -> None:
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        settings = self._settings(
            group,
            0.0 if found_inf is None else found_inf,
            1.0 if grad_scale is None else grad_scale,
        )
        params = group["params"]
        tensors = GroupTensors(
            params if isinstance(params, list) else list(params),
            self.state,
            [*self._state_keys(group), "step"],
            partial(self._prepare_state, group),
        )
        kind = {"unscale": grad_scale is not None, "fuse": fuse}
        if index not in self._plans or not self._plans[index].try_run(tensors, settings, **kind):
            self._plans[index] = Plan(self._rule, tensors, **kind)
            self._plans[index].try_run(tensors, settings, **kind)

    def _prepare_state(self, group: Group, param: Tensor) -> None:
        """Create missing state, and refuse what would take a kernel outside its tensors."""
        grad = param.grad
        assert grad is not None
        if grad.layout != torch.strided:
            raise RuntimeError(
                f"{type(self).__name__} does not support sparse gradients: "
                "use torch.optim.SparseAdam, or make the gradient dense"
            )
        state = self.state[param]
        streams = {"parameter": param, "gradient": grad}
        for key in self._state_keys(group):
            if key not in state:
                state[key] = torch.zeros_like(param, dtype=self._state_dtype(group, param))
            streams[key] = state[key]
        for name, tensor in streams.items():
            layout.require_match(name, tensor, param)

        on_device = param.is_cuda and layout.has_address(param)
        device = param.device if on_device or group["capturable"] else torch.device("cpu")
        step = state.get("step", 0)
        if not isinstance(step, Tensor):
            state["step"] = torch.full((), step, dtype=torch.float32, device=device)
            return
        if step.numel() != 1:
            raise RuntimeError(f"The step count must be one number, not {list(step.shape)}")
        layout.require_storage("step count", step)
        if (step.dtype, step.device) != (torch.float32, device):
            state["step"] = step.to(device, torch.float32)

    def _state_dtype(self, group: Group, param: Tensor) -> torch.dtype:
        dtype: torch.dtype = self._option(group, "state_dtype") or param.dtype
        if dtype == torch.float16 and not self._warned_of_fp16_state:
            self._warned_of_fp16_state = True
            warnings.warn(
                "Optimizer state in fp16 underflows for small gradients, and training can diverge "
                "without a NaN. Pass state_dtype=torch.float32.",
                stacklevel=2,
            )
        if param.is_complex() and not dtype.is_complex:
            return dtype.to_complex()
        return dtype

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_spell_dtypes, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours or of torch's. Options that it lacks keep their values."""
        loaded: dict[str, Any] = {}

        def keep_own_options(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = list(checkpoint["param_groups"])
            for index, group in enumerate(self.param_groups[: len(groups)]):
                own = {key: group[key] for key in self._own_defaults if key in group}
                merged = groups[index] = own | groups[index]
                if (spelt := merged.get("state_dtype")) in _SPELT_DTYPES:
                    merged["state_dtype"] = _SPELT_DTYPES[spelt]
                self._check_options(merged)
            loaded.update(checkpoint, param_groups=groups)
            return loaded

        def restore_precision(_: Any) -> None:
            # torch's loader has rounded every state tensor to its parameter's dtype.
            for group, saved in zip(self.param_groups, loaded["param_groups"], strict=True):
                for param, key in zip(group["params"], saved["params"], strict=True):
                    for name, value in loaded["state"].get(key, {}).items():
                        if name in self._state_keys(group):
                            dtype = self._state_dtype(group, param)
                            self.state[param][name] = value.to(param.device, dtype)

        # As hooks, these see the checkpoint after the user's own hooks, and finish before theirs.
        with (
            self.register_load_state_dict_pre_hook(keep_own_options),
            self.register_load_state_dict_post_hook(restore_precision, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}


def backends_used(optimizer: FusedOptimizer) -> list[str]:
    """The back ends that served the last step."""
    return sorted({name for plan in optimizer._plans.values() for name in plan.backends})


def _spell_dtypes(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> None:
    """torch.distributed.checkpoint takes only tensors and plain values."""
    for group in checkpoint["param_groups"]:
        if group.get("state_dtype") is not None:
            group["state_dtype"] = str(group["state_dtype"])
