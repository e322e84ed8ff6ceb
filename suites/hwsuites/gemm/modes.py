"""A former name of what `hwbench.accelerators` offers. New code asks that package."""

from hwbench.accelerators import accelerator_of


def set_mode(mode: str, device: str, *, batched_16_bit: bool = False) -> None:
    accelerator_of(device).set_gemm_mode(mode, batched_16_bit=batched_16_bit)
