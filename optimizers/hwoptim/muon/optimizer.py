"""Muon as a `torch.optim` class."""

from operator import itemgetter
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hwoptim import layout
from hwoptim.base import FusedOptimizer
from hwoptim.muon.newton_schulz import USUAL_COEFFICIENTS
from hwoptim.muon.plan import SCALES, MuonPlan, PlainMuonPlan
from hwoptim.rules import RULES, Rule, WeightUpdate, may_be_stacked
from hwoptim.state import StateDtype, StateSpec
from hwoptim.stepping import Group, require_choice

_NS_DTYPES = (*layout.DTYPES, "auto")
_MOST_NS_STEPS = 99
# The settings that every group has, which are all but `ns_dtype` and `stacked`.
_OF_TORCH = itemgetter(*RULES["muon"].settings[:-2])
# A group that AdamW steps starts from AdamW's own values. Muon's `eps` guards something else.
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


class Muon(FusedOptimizer, torch.optim.Muon):
    """A drop-in for `torch.optim.Muon` that batches matrices of one shape, and serves a model.

        m = momentum * m + (1 - momentum) * g
        X = momentum * m + (1 - momentum) * g        (without `nesterov`, X = m)
        X = X / max(norm(X), eps)
        X = a * X + (b * A + c * A @ A) @ X          `ns_steps` times, with A = X @ X.T
        w = w * (1 - lr * weight_decay) - lr * scale * X

    Matrices are multiplied in batches of up to 1M elements on a CPU and 32M on a GPU. With the
    usual coefficients, a large oblong one takes several steps at a time on A alone. The results
    differ from torch's by roundings of the products. Except for bf16 products, X is always
    normalised in fp32, so fp16 takes gradients of any size. One NaN spreads to its whole matrix.
    With stochastic rounding the state has a "step", which counts two for each step. Only an AdamW
    group can have `offload`.

    `adjust_lr_fn` gives the scale from each matrix's shape: sqrt(max(1, rows / columns)) for None
    and "original", 0.2 * sqrt(max(rows, columns)) for "match_rms_adamw", and sqrt(rows / columns)
    for "spectral_unclamped". The arguments that torch lacks are those of `hwoptim.AdamW`, and
    these, of which the last two are for a group:

    Args:
        ns_dtype: the dtype of the products. "auto" is bf16 where the device multiplies it in
            hardware, fp16 on older GPUs, and otherwise fp32. There it spends about two of
            fp32's digits on speed, where `torch.float32` spends one.
        use_muon: False in a group has AdamW step it, with that group's `lr`, `weight_decay`,
            `betas` and `eps`. That is for embeddings, the output layer, biases and gains.
        stacked: how to take a tensor of more than two dimensions. With True its last two hold a
            matrix, such as an expert, that is stepped alone. With False it is a convolution: the
            matrix of its first dimension by all the others. It is needed where a shape fits both.

    Example:
        >>> layer = torch.nn.Linear(2, 2)
        >>> _ = layer.weight.data.zero_(), layer.bias.data.zero_()
        >>> groups = [{"params": [layer.weight]}, {"params": [layer.bias], "use_muon": False}]
        >>> optimizer = Muon(groups, lr=1, ns_dtype=torch.float32)
        >>> layer.weight.grad, layer.bias.grad = torch.tensor([[9.0, 0], [0, 1]]), torch.ones(2)
        >>> optimizer.step()
        >>> [round(value, 1) for value in layer.weight.diag().tolist() + layer.bias.tolist()]
        [-0.7, -0.8, -1.0, -1.0]

    Source: Jordan et al. 2024, kellerjordan.github.io/posts/muon.
    """

    _rule = RULES["muon"]
    _extra_defaults = FusedOptimizer._extra_defaults | {
        "ns_dtype": "auto",
        "use_muon": True,
        "stacked": None,
        "maximize": False,
        "capturable": False,
        "fused": None,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = USUAL_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | Literal["auto"] = "auto",
        maximize: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        state_dtype: StateDtype = None,
        weight_update: WeightUpdate | None = None,
        seed: int | None = None,
        max_grad_norm: float | None = None,
        release_gradients: bool = False,
    ) -> None:
        for_torch = self._take_options(locals())
        # torch's constructor checks the numbers, but refuses all that is no matrix, and some
        # releases lack a scale. So it sees neither, and the real groups follow.
        for_torch.update(params=[{"params": []}], adjust_lr_fn=None)
        super().__init__(**for_torch)
        torch.optim.Optimizer.__init__(self, params, self.defaults | {"adjust_lr_fn": adjust_lr_fn})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and not self._option(param_group, "use_muon"):
            for name, value in _ADAMW_DEFAULTS.items():
                param_group.setdefault(name, value)
        super().add_param_group(param_group)

    def _rule_of(self, group: Group) -> Rule:
        return self._rule if self._option(group, "use_muon") else RULES["adamw"]

    def _plan_kind(self, spec: StateSpec, *, recorded: bool) -> Any:
        if spec.rule is not self._rule:
            return super()._plan_kind(spec, recorded=recorded)
        return PlainMuonPlan if recorded else MuonPlan

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        given = self.defaults | group
        if not self._option(group, "use_muon"):
            betas = given.get("betas", ())
            if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
                raise ValueError(f"Invalid betas {betas}: give two numbers from 0 to under 1")
            return
        require_choice("ns_dtype", self._option(group, "ns_dtype"), _NS_DTYPES)
        require_choice("adjust_lr_fn", given["adjust_lr_fn"], tuple(SCALES))
        require_choice("stacked", self._option(group, "stacked"), (None, True, False))
        if type(steps := given["ns_steps"]) is not int or not 0 <= steps <= _MOST_NS_STEPS:
            raise ValueError(f"Invalid ns_steps {steps!r}: use a whole number up to 99")
        if len(given["ns_coefficients"]) != 3:
            raise ValueError(f"Invalid ns_coefficients {given['ns_coefficients']}: give a, b and c")
        if self._option(group, "offload"):
            raise ValueError("Muon's products stay on the device: offload only with use_muon=False")

    def _check_params(self, group: Group) -> None:
        for param in group["params"] if self._option(group, "use_muon") else ():
            if param.ndim < 2 or param.is_complex():
                raise ValueError(
                    f"Muon steps real matrices, not {list(param.shape)} {param.dtype}: put such "
                    'parameters in a group with "use_muon": False, which AdamW steps'
                )
            if self._option(group, "stacked") is None and may_be_stacked(param.shape):
                raise ValueError(
                    f"A parameter of shape {list(param.shape)} may be a stack of matrices or a "
                    'convolution. Give its group "stacked": True for a stack, such as experts, or '
                    '"stacked": False for a convolution'
                )

    def _settings(self, group: Group) -> tuple[Any, ...]:
        if self._option(group, "use_muon"):
            return (
                *_OF_TORCH(group),
                self._option(group, "ns_dtype"),
                self._option(group, "stacked"),
            )
        beta1, beta2 = group["betas"]
        return group["lr"], beta1, beta2, group["eps"], group["weight_decay"], False, True
