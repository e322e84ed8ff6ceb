"""What a GPU can do. torch calls AMD's cards `cuda` too, so that name does not mean NVIDIA."""

import torch


def is_rocm(spec: str) -> bool:
    return spec != "cpu" and torch.version.hip is not None


def is_older_than(spec: str, capability: tuple[int, int]) -> bool:
    """Only of NVIDIA's cards: the numbers that ROCm reports mean something else."""
    return (
        spec != "cpu" and not is_rocm(spec) and torch.cuda.get_device_capability(spec) < capability
    )


def lacks_bf16(spec: str) -> bool:
    """`torch.cuda.is_bf16_supported` counts emulation, and so says yes on every card."""
    return is_older_than(spec, (8, 0))


def lacks_triton_support(spec: str) -> bool:
    """Triton, and so torch.compile, support no card before Volta."""
    return is_older_than(spec, (7, 0))
