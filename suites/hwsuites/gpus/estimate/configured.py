"""Complete a job from its model's config and its adapter's, and refuse one that makes no sense."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hwbench.errors import InputError, blaming, quote
from hwsuites.convergence.job import NF4_BITS, Job
from hwsuites.convergence.pretrained.locating import (
    Kind,
    Pretrained,
    adapter_at,
    locate,
)

# The bits of a frozen weight, with its share of the scales. bitsandbytes has an fp32 scale for 64
# weights, or with double quantisation an 8-bit one. GPTQ and AWQ have a 16-bit one and a zero
# for 128.
BITS = {"nf4": NF4_BITS, "double nf4": 4.127, "int8": 8.0} | {
    f"{method} {bits}-bit": bits + (16 + bits) / 128
    for method in ("gptq", "awq")
    for bits in (2, 3, 4, 8)
}


# transformers has no backward pass for these, and trains them widened to 16 bits.
WIDENED = ("mxfp4", "fp8")


def configured(job: Job) -> tuple[Job, Pretrained, Any]:
    """Give the whole job, its model, and peft's config if `--model` names an adapter."""
    model, adapter = _model_and_adapter(job.model)
    config = model.config
    if adapter is not None:
        if adapter.is_prompt_learning:
            raise InputError(f"{job.model} learns a prompt, which cannot be traced: name its base")
        model = model.as_kind(Kind.CLASSIFIER) if adapter.task_type == "SEQ_CLS" else model
        if job.lora or job.lora_targets:
            raise InputError(
                f"{job.model} has its own adapters: leave out --lora, or name its base"
            )
        job = replace(job, lora=getattr(adapter, "r", 1))
    stored = quantisation_of(config)
    if stored and stored not in (*BITS, *WIDENED):
        raise InputError(
            f"{model.given} is quantised as {quote(stored)}, whose training is not known. Name the "
            "model that it was made from, and add --quantize nf4"
        )
    if job.quantize and stored in BITS and "nf4" not in stored:
        raise InputError(f"{model.given} is quantised as {stored} already: leave out --quantize")
    job = replace(
        job,
        quantize=stored if stored in BITS else job.quantize,
        checkpointing=job.checkpointing or bool(getattr(config, "gradient_checkpointing", False)),
    ).checked()
    if model.kind is Kind.IMAGES:
        if job.length > 1:
            raise InputError(f"{model.given} takes images of its config's size: leave out --length")
        job = replace(job, length=1)
    return job.sized_for(model, on_a_cpu=False), model, adapter


def _model_and_adapter(given: str) -> tuple[Pretrained, Any]:
    """The hub is asked for an adapter only where it has no model."""
    found = adapter_at(given) if Path(given).expanduser().is_dir() else None
    if found is None:
        try:
            return locate(given, list(Kind)), None
        except InputError:
            with suppress(InputError):
                found = adapter_at(given)
            if found is None:
                raise
    base, adapter = found
    with blaming("the base of", given):
        return locate(base, list(Kind)), adapter


def quantisation_of(config: Any) -> str:
    given = getattr(config, "quantization_config", None)
    given = given or getattr(config.get_text_config(), "quantization_config", None)
    if not isinstance(given, dict):
        return ""
    if given.get("load_in_4bit") or given.get("_load_in_4bit"):
        return "double nf4" if given.get("bnb_4bit_use_double_quant") else "nf4"
    if given.get("load_in_8bit") or given.get("_load_in_8bit"):
        return "int8"
    method = str(given.get("quant_method")).lower()
    return f"{method} {given.get('bits', 4)}-bit" if method in ("gptq", "awq") else method


def wants_flash_attention(config: Any) -> bool:
    return "flash" in str(config._attn_implementation)
