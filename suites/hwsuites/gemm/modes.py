"""Set torch's switches for a reduction mode. They are process-wide: the engine puts them back."""

import torch

from hwbench.hardware.features import is_rocm


def library_for(mode: str, *, batched_16_bit: bool) -> str:
    """Only cuBLASLt can be told not to split, and only it reads the reduction switch for `bmm`."""
    return "cublaslt" if mode == "no-split-k" or (mode == "strict" and batched_16_bit) else "cublas"


def set_mode(mode: str, device: str, *, batched_16_bit: bool = False) -> None:
    """Every switch is set, so that a mode means the same whatever came before it."""
    if is_rocm(device) and mode not in ("strict", "tf32"):
        raise NotImplementedError("torch's ROCm build has no reduction switches")
    matmul = torch.backends.cuda.matmul
    # This one call keeps the older and the newer switches in step, on CUDA and on the CPU.
    torch.set_float32_matmul_precision("high" if mode == "tf32" else "highest")
    reduced_and_split = mode in ("reduced", "16-bit-accumulation"), mode != "no-split-k"
    matmul.allow_fp16_reduced_precision_reduction = reduced_and_split
    matmul.allow_bf16_reduced_precision_reduction = reduced_and_split
    matmul.allow_fp16_accumulation = mode == "16-bit-accumulation"
    # ROCm's default library depends on the card, and either name would replace it.
    if device != "cpu" and not is_rocm(device):
        torch.backends.cuda.preferred_blas_library(library_for(mode, batched_16_bit=batched_16_bit))
