"""Each implementation at its best settings. Planning reads this file, so imports come late."""

import warnings
from collections.abc import Callable
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hwbench.errors import UnavailableError
from hwsuites.optimizer import requirements
from hwsuites.optimizer.implementations import EXTRA_STATE, Job, Stepper

if TYPE_CHECKING:
    from torch import Tensor

_CLASS_NAMES = {"adamw": "AdamW", "lion": "Lion"}


def ours(job: Job, weight_update: str) -> list[Stepper]:
    import torch

    import hwoptim
    from hwoptim.base import backends_used

    options = job.options | {"state_dtype": job.model.dtypes[1], "capturable": job.capturable}
    if weight_update != "nearest":
        options["weight_update"] = weight_update
    if weight_update == "stochastic":
        options["seed"] = 0
    optimizer = getattr(hwoptim, _CLASS_NAMES[job.optimizer])(job.model.params, **options)
    makers = {"step": _step_count(job, beside_param=True)}
    if weight_update == "kahan":
        makers[EXTRA_STATE["kahan"].key] = torch.zeros_like
    elif weight_update == "master":
        makers[EXTRA_STATE["master"].key] = lambda param: param.detach().float()
    job.resume(optimizer, **makers)
    return [Stepper(optimizer, optimizer.step, lambda: " + ".join(backends_used(optimizer)))]


def torch_adamw(job: Job, **flags: Any) -> list[Stepper]:
    import torch

    optimizer = torch.optim.AdamW(
        job.model.params, **job.options, **flags, capturable=job.capturable
    )
    job.resume(optimizer, step=_step_count(job, beside_param="fused" in flags or job.capturable))
    return [Stepper(optimizer, optimizer.step, lambda: "torch")]


def compiled(job: Job) -> list[Stepper]:
    from hwsuites.optimizer.compiled import CompiledOptimizer

    optimizer = CompiledOptimizer(job.optimizer, job.model.params, job.options, job.steps_taken)
    job.resume(optimizer)

    def backend() -> str:
        if not optimizer.was_compiled:
            raise UnavailableError("torch.compile compiled nothing: unset TORCHDYNAMO_DISABLE")
        return "torch inductor, per tensor"

    return [Stepper(optimizer, optimizer.step, backend)]


def deepspeed(job: Job) -> list[Stepper]:
    import torch

    kind = {"adamw": "Adam", "lion": "Lion"}[job.optimizer]
    make = getattr(import_module(f"deepspeed.ops.{kind.lower()}"), f"DeepSpeedCPU{kind}")
    fp32_state = job.model.dtypes[1] == torch.float32
    try:
        optimizer = make(job.model.params, **job.options, fp32_optimizer_states=fp32_state)
    except Exception as error:
        if "not been implemented" in str(error):
            raise UnavailableError(
                f"this DeepSpeed cannot build CPU{kind} here: pip install 'deepspeed>=0.19.8'"
            ) from error
        # Asked only now, because an installation with its kernels built in needs no tools.
        requirements.extension_tools("DeepSpeed")
        raise
    job.resume(optimizer, step=lambda _: job.steps_taken)
    return [Stepper(optimizer, optimizer.step, _named("deepspeed", f"CPU{kind}"))]


def optimi(job: Job) -> list[Stepper]:
    """Without its Kahan sum, which is on by default in 16 bits, it does the others' work."""
    import torch

    make = getattr(import_module("optimi"), _CLASS_NAMES[job.optimizer])
    # The default is Triton on a GPU, and else a loop. AdamW's foreach overwrites the gradients.
    settings: dict[str, dict[str, bool]] = {"default": {}}
    if job.model.params[0].is_cuda and not _suits_a_peers_triton_kernel(job):
        settings = {"loop": {"triton": False}}
    if job.optimizer == "lion":
        settings["foreach"] = {"foreach": True}
    steppers = []
    for name, flags in settings.items():
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            optimizer = make(job.model.params, **job.options, kahan_sum=False, **flags)
        # Its first step chooses the back end, and starts the count again.
        job.model.give_gradients(0)
        job.resume(optimizer, kahan_comp=lambda param: param.new_zeros(1))
        optimizer.step()
        for group in optimizer.param_groups:
            if "step" in group:
                group["step"] = torch.full_like(group["step"], job.steps_taken)
        steppers.append(Stepper(optimizer, optimizer.step, _named("torch-optimi", name)))
    return steppers


def lion_pytorch(job: Job) -> list[Stepper]:
    params, loop = job.model.params, import_module("lion_pytorch").Lion
    optimizers = {"loop": loop(params, **job.options)}
    if find_spec("lion_pytorch.foreach"):
        optimizers["foreach"] = import_module("lion_pytorch.foreach").Lion(params, **job.options)
    if params[0].is_cuda and _suits_a_peers_triton_kernel(job):
        optimizers["triton"] = loop(params, **job.options, use_triton=True)
    for optimizer in optimizers.values():
        job.resume(optimizer)
    return [Stepper(o, o.step, _named("lion-pytorch", name)) for name, o in optimizers.items()]


def _suits_a_peers_triton_kernel(job: Job) -> bool:
    """Not in fp64, because those kernels compute in fp32 or take their scalars in it."""
    from hwbench.hardware.features import lacks_triton_support

    weight = job.model.params[0]
    supported = find_spec("triton") is not None and not lacks_triton_support(str(weight.device))
    return supported and weight.itemsize < 8


def _step_count(job: Job, *, beside_param: bool) -> Callable[["Tensor"], "Tensor"]:
    import torch

    return lambda param: torch.tensor(
        job.steps_taken, dtype=torch.float32, device=param.device if beside_param else "cpu"
    )


def _named(distribution: str, setting: str) -> Callable[[], str]:
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        version = "(no version)"
    return lambda: f"{distribution} {version} {setting}"
