"""The lines of torch that apply a configuration to a user's training loop."""

import textwrap

from hwbench.device_kinds import DeviceKind
from hwoptim.formats import FORMATS
from hwsuites.convergence.recipes import (
    FIRST_LOSS_SCALE,
    TORCH_FLAGS,
    USUAL_EPS,
    Configuration,
    is_for_embeddings,
)

_DTYPES = {name: f"torch.{each.torch_name}" for name, each in FORMATS.items()}
_WIDTH = 100
_MATMUL = "torch.backends.cuda.matmul"
_CUBLASLT = 'torch.backends.cuda.preferred_blas_library("cublaslt")'


def torch_lines(configuration: Configuration, kind: DeviceKind) -> list[str]:
    """They expect `model`, `lr`, `batches` and `loss_of`."""
    parts = configuration.parts
    module, _, maker = configuration.impl.partition(":")
    if configuration.impl in TORCH_FLAGS:
        module, maker = "torch", f"optim.{configuration.rule.class_name}"
    options = {key: repr(value) for key, value in configuration.options.items()} | {"lr": "lr"}
    options.pop("seed", None)
    if module in ("torch", "hwoptim"):
        # These are their defaults. Another class may have others.
        options.pop("betas", None)
        if configuration.eps == USUAL_EPS and not is_for_embeddings(configuration.optimizer):
            options.pop("eps", None)
    if parts.fp32_state:
        options["state_dtype"] = _DTYPES["fp32"]
    keywords = ", ".join(f"{key}={value}" for key, value in options.items())
    make = f"{module}.{maker or configuration.rule.class_name}"

    lines = [f"import {name}" for name in dict.fromkeys(["torch", module])]
    if kind.has_reduction_switches and not is_for_embeddings(configuration.optimizer):
        lines += _switches(configuration.mode, parts.products)
        if configuration.mode != "tf32":
            lines.append(
                "torch.backends.cudnn.allow_tf32 = False  # as measured: convolutions in full fp32"
            )
    device = kind.torch_type
    if parts.weights != "fp32":
        lines.append(f"model.to({_DTYPES[parts.weights]})  # float inputs too")
    lines += _call(f"optimizer = {make}", f"model.parameters(), {keywords}")
    if parts.scaled:
        lines.append(f'scaler = torch.amp.GradScaler("{device}", init_scale={FIRST_LOSS_SCALE})')

    body = ["loss = loss_of(model, *batch)  # yours"]
    if parts.autocast:
        body = [f'with torch.autocast("{device}", {_DTYPES[parts.autocast]}):', f"    {body[0]}"]
    if parts.scaled:
        body += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    else:
        body += ["loss.backward()", "optimizer.step()"]
    return [
        *lines,
        "for batch in batches:",
        *(f"    {x}" for x in [*body, "optimizer.zero_grad()"]),
    ]


def _call(start: str, arguments: str) -> list[str]:
    if len(line := f"{start}({arguments})") <= _WIDTH:
        return [line]
    return [f"{start}(", *(f"    {part}" for part in textwrap.wrap(arguments, _WIDTH - 4)), ")"]


def _switches(mode: str, dtype: str) -> list[str]:
    if mode == "tf32":
        return ['torch.set_float32_matmul_precision("high")']
    if dtype not in ("fp16", "bf16"):
        return []
    reduction = f"{_MATMUL}.allow_{dtype}_reduced_precision_reduction"
    return {
        "strict": [f"{_CUBLASLT}  # so that bmm obeys the next line", f"{reduction} = False"],
        "reduced": [f"{reduction} = True  # torch's default"],
        "no-split-k": [_CUBLASLT, f"{reduction} = (False, False)"],
        "16-bit-accumulation": [f"{_MATMUL}.allow_fp16_accumulation = True"],
    }[mode]
