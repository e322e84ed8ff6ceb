"""The values of the `impl` axis. To add one, write what builds it and give it a row.

Planning reads this file, so torch and the peers are imported late.
"""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hwbench.errors import UnavailableError
from hwbench.planning.protocol import Case
from hwoptim.formats import FORMATS, INT8
from hwoptim.rules import ELEMENTWISE, LOW_BITS, RULES
from hwsuites import peers
from hwsuites.rule_settings import Options, timed_slots

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from hwsuites.optimizer.model import Model

# An optimizer for each setting that can be the best, by the name of the code that it runs.
Candidates = dict[str, "Optimizer"]


@dataclass(frozen=True)
class Implementation:
    # The fastest of its candidates is checked and timed.
    build: Callable[["Request"], Candidates]
    # The rules that it has. A peer lists them, so that a new rule does not enrol in it.
    optimizers: Sequence[str]
    peer: bool = True
    # Raises if the machine lacks something, or if the device will not do.
    require: Callable[[Case], object] = lambda case: None
    # Whether its step can be recorded in a CUDA graph, step count and all.
    capturable: bool = False
    # The pairs of the weights' dtype and the state's that it has. None stands for all.
    dtypes: Sequence[tuple[str, str]] | None = None
    # Whether it computes in at least fp32 and rounds once.
    widens: bool = False
    weight_update: str = "nearest"
    # For Muon, the format of its products, where that is not the default.
    ns_dtype: str = ""
    # The `impl` that trains with its kernel, where that has another name.
    trains_as: str = ""
    # Where it stores other values than a rule's usual ones, the name of its own prediction.
    predictions: Mapping[str, str] = field(default_factory=dict)
    # If it has 8-bit state, the name under which `checks` reads that.
    coding: str = ""
    # Whether it means something only in a group with 8-bit state.
    only_for_int8: bool = False
    # Whether it steps a model of its own, all in fp32, whatever the group's dtypes are.
    in_fp32: bool = False
    # From the tensors' sizes, the most elements that a step allocates.
    temporary: Callable[[Sequence[int]], int] = lambda sizes: 0

    def low_bits_itemsize(self, dtype: str) -> int:
        """Count the bytes that its weight update keeps beside each weight."""
        low_bits = LOW_BITS.get(self.weight_update)
        return low_bits.itemsize(dtype) if low_bits else 0


@dataclass(frozen=True)
class Request:
    """Asks for an optimizer in mid-training, whose slots are the model's own buffers."""

    impl: Implementation
    rule: str
    model: "Model"
    options: Options
    steps_taken: int
    capturable: bool = False

    def build(self) -> Candidates:
        return self.impl.build(self)

    def class_in(self, module: str) -> Any:
        return getattr(import_module(module), RULES[self.rule].class_name)

    def resumed(self, optimizer: "Optimizer", **makers: Callable[[Any], object]) -> "Optimizer":
        """Give each parameter its slots, and whatever else `makers` make from it.

        With 8-bit state, the optimizer makes all of that itself, in a step.
        """
        if self.model.is_coded:
            self.model.give_gradients(1)
            optimizer.step()
            return optimizer
        for param, *slots in zip(self.model.params, *self.model.slots, strict=True):
            optimizer.state[param] = {key: make(param) for key, make in makers.items()}
            optimizer.state[param].update(zip(timed_slots(self.rule), slots, strict=True))
        return optimizer

    def step_count(self, *, beside_param: bool) -> dict[str, Callable[[Any], object]]:
        """For `resumed`, the maker of a count as torch keeps it, if the rule has one."""
        import torch

        device = self.model.params[0].device if beside_param else "cpu"
        count = torch.tensor(self.steps_taken, dtype=torch.float32, device=device)
        return {"step": lambda _: count.clone()} if RULES[self.rule].counts_steps else {}


def _hwoptim(request: Request) -> Candidates:
    import torch

    model, update = request.model, request.impl.weight_update
    group: Options = {"params": model.params}
    optimizer = request.class_in("hwoptim")(
        [group | {"stacked": False} if request.rule == "muon" else group],
        weight_update=update,
        state_dtype=INT8.name if model.is_coded else model.dtypes[1],
        capturable=request.capturable,
        **request.options,
    )
    makers = request.step_count(beside_param=True)
    if update == "master":
        makers[LOW_BITS[update].key] = lambda param: param.detach().float()
    elif update in LOW_BITS:
        dtype = torch.int8 if update == "master24" else None
        makers[LOW_BITS[update].key] = partial(torch.zeros_like, dtype=dtype)
    return {"hwoptim": request.resumed(optimizer, **makers)}


def _torch(request: Request, **flags: Any) -> Candidates:
    make = request.class_in("torch.optim")
    # A class without a step count can be captured as it is, and has no such argument.
    if "capturable" in inspect.signature(make).parameters:
        flags["capturable"] = request.capturable
    # Muon has only its loop.
    if request.rule == "muon":
        del flags["foreach"]
    optimizer = make(request.model.params, **request.options, **flags)
    count = request.step_count(beside_param="fused" in flags or request.capturable)
    return {"torch": request.resumed(optimizer, **count)}


def _torchs_muon_in_fp32(request: Request) -> Candidates:
    """Run torch's own code without its cast, as the peer on a device that lacks bf16 units."""
    from unittest.mock import patch

    import torch

    optimizer: Any = _torch(request, foreach=False)["torch"]
    optimizer.step = patch.object(torch.Tensor, "bfloat16", torch.Tensor.float)(optimizer.step)
    return {"torch, with fp32 products": optimizer}


def _compiled(request: Request) -> Candidates:
    from hwsuites.optimizer.compiled import CompiledOptimizer

    params, options = request.model.params, request.options
    optimizer = CompiledOptimizer(request.rule, params, options, request.steps_taken)
    return {"torch inductor, per tensor": request.resumed(optimizer)}


def _deepspeed(request: Request) -> Candidates:
    kind = {"adamw": "Adam", "lion": "Lion"}[request.rule]
    make = getattr(import_module(f"deepspeed.ops.{kind.lower()}"), f"DeepSpeedCPU{kind}")
    fp32_state = request.model.dtypes[1].itemsize == FORMATS["fp32"].itemsize
    try:
        optimizer = make(request.model.params, **request.options, fp32_optimizer_states=fp32_state)
    except Exception as error:
        if "not been implemented" in str(error):
            raise UnavailableError(
                f"this DeepSpeed cannot build CPU{kind} here: pip install 'deepspeed>=0.19.8'"
            ) from error
        # Asked only now, because an installation with its kernels built in needs no tools.
        peers.require_extension_tools("DeepSpeed")
        raise
    request.resumed(optimizer, step=lambda _: request.steps_taken)
    return {f"{_release('deepspeed')} CPU{kind}": optimizer}


def _optimi(request: Request) -> Candidates:
    """Build it without its Kahan sum, the default in 16 bits, so that it does the others' work."""
    from hwbench.accelerators import accelerator_of

    model, make = request.model, request.class_in("optimi")
    # The default is Triton on a GPU, and else a loop. AdamW's foreach overwrites the gradients.
    settings: dict[str, dict[str, bool]] = {"default": {}}
    if not (accelerator_of(model.params[0].device).is_host or _suits_triton(model)):
        settings = {"loop": {"triton": False}}
    if request.rule == "lion":
        settings["foreach"] = {"foreach": True}
    candidates = {}
    for name, flags in settings.items():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            optimizer = make(model.params, **request.options, kahan_sum=False, **flags)
        # Its first step chooses the back end, and starts the count again.
        model.give_gradients(0)
        request.resumed(optimizer, kahan_comp=lambda param: param.new_zeros(1)).step()
        for group in optimizer.param_groups:
            if "step" in group:
                group["step"] = group["step"].clone().fill_(request.steps_taken)
        candidates[f"{_release('torch-optimi')} {name}"] = optimizer
    return candidates


def _lion_pytorch(request: Request) -> Candidates:
    makers = {"loop": request.class_in("lion_pytorch")}
    if find_spec("lion_pytorch.foreach"):
        makers["foreach"] = request.class_in("lion_pytorch.foreach")
    if _suits_triton(request.model):
        makers["triton"] = partial(makers["loop"], use_triton=True)
    release, params = _release("lion-pytorch"), request.model.params
    return {
        f"{release} {name}": request.resumed(make(params, **request.options))
        for name, make in makers.items()
    }


def _eight_bit_peer(request: Request) -> Candidates:
    """Build it with its defaults, the fastest: no paging, and no stochastic rounding of weights."""
    import torch

    peer = request.impl.coding
    if peer == "torchao" and torch._dynamo.config.disable:
        raise UnavailableError("torchao's step needs torch.compile: unset TORCH_COMPILE_DISABLE")
    make = peers.eight_bit_class(peer, request.rule)
    optimizer = make(request.model.params, **request.options)
    return {f"{_release(peer)} {make.__name__}": request.resumed(optimizer)}


def _suits_triton(model: "Model") -> bool:
    """Whether a peer's Triton kernel will do. They compute in fp32, or take their scalars in it."""
    from hwbench.accelerators import accelerator_of

    weight = model.params[0]
    supported = find_spec("triton") is not None and accelerator_of(weight.device).has_triton
    return supported and weight.itemsize < 8


def _release(distribution: str) -> str:
    try:
        return f"{distribution} {metadata.version(distribution)}"
    except metadata.PackageNotFoundError:
        return f"{distribution} (no version)"


def _one_at_a_time(sizes: Sequence[int]) -> int:
    """A loop holds the last tensor's temporary while it builds the next in two steps."""
    return 3 * max(sizes)


def all_at_once(sizes: Sequence[int]) -> int:
    return max(sum(sizes), _one_at_a_time(sizes))


_STATE_AS_WEIGHTS = [(dtype, dtype) for dtype in FORMATS]
_IN_TORCH = [name for name, rule in ELEMENTWISE.items() if rule.in_torch]
_ours = partial(
    Implementation, _hwoptim, peer=False, widens=True, capturable=True, coding="hwoptim"
)
_torchs = partial(Implementation, optimizers=_IN_TORCH, dtypes=_STATE_AS_WEIGHTS, capturable=True)
_fused = partial(_torchs, partial(_torch, fused=True), widens=True)


def _eight_bit(peer: str, *, widens: bool) -> Implementation:
    return Implementation(
        _eight_bit_peer,
        optimizers=peers.EIGHT_BIT_PEERS[peer],
        require=lambda case: peers.require_eight_bit(peer, case.device, case["dtype"]),
        dtypes=[(dtype, INT8.name) for dtype in ("fp32", "fp16", "bf16")],
        widens=widens,
        coding=peer,
        only_for_int8=True,
        # They widen a tensor's weights, gradients and moments to fp32.
        temporary=lambda sizes: 14 * max(sizes),
    )


# What 8-bit state takes the place of.
IN_FP32 = "torch-fused-fp32"
# A speed-up is over the first peer here that was timed.
IMPLEMENTATIONS = {
    "hwoptim": _ours([*ELEMENTWISE, "muon"]),
    **{
        f"hwoptim-{update}": _ours(list(ELEMENTWISE), weight_update=update, trains_as="hwoptim")
        for update in ("stochastic", "kahan", "master", "master24")
    },
    "torch-fused": _fused(),
    "torch-foreach": _torchs(partial(_torch, foreach=True), temporary=sum),
    "torch-forloop": _torchs(
        partial(_torch, foreach=False), optimizers=[*_IN_TORCH, "muon"], temporary=_one_at_a_time
    ),
    IN_FP32: _fused(only_for_int8=True, in_fp32=True, trains_as="torch-fused"),
    "bitsandbytes": _eight_bit("bitsandbytes", widens=False),
    "torchao": _eight_bit("torchao", widens=True),
    "deepspeed": Implementation(
        _deepspeed,
        optimizers=["adamw", "lion"],
        require=peers.require_deepspeed,
        dtypes=[(dtype, state) for dtype in ("fp32", "fp16", "bf16") for state in (dtype, "fp32")],
        widens=True,
    ),
    "torch-compile": Implementation(
        _compiled,
        optimizers=["adamw", "lion"],
        require=lambda case: peers.require_inductor(case.device, case["dtype"]),
        widens=True,
        temporary=lambda sizes: 6 * max(sizes),
    ),
    "optimi": Implementation(
        _optimi,
        optimizers=["adamw", "lion"],
        require=lambda _: peers.require_package("optimi", "torch-optimi"),
        dtypes=_STATE_AS_WEIGHTS,
        predictions={"adamw": "debiased adamw"},
        temporary=all_at_once,
    ),
    "lion-pytorch": Implementation(
        _lion_pytorch,
        optimizers=["lion"],
        require=lambda _: peers.require_package("lion_pytorch", "lion-pytorch"),
        dtypes=_STATE_AS_WEIGHTS,
        temporary=all_at_once,
    ),
    **{
        f"hwoptim-ns-{name}": _ours(["muon"], ns_dtype=name)
        for name in ("auto", "bf16", "fp16", "fp32")
    },
    "torch-ns-fp32": _torchs(
        _torchs_muon_in_fp32, optimizers=["muon"], ns_dtype="fp32", temporary=_one_at_a_time
    ),
}
IMPLS_IF_OMITTED = (
    *("hwoptim", "hwoptim-stochastic", "hwoptim-kahan", "hwoptim-master"),
    *("torch-fused", "torch-foreach", "torch-forloop"),
    *("deepspeed", "torch-compile", "optimi", "lion-pytorch"),
)
