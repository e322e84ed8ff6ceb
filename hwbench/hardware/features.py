"""Former names of what `hwbench.accelerators` offers. New code asks that package."""

from importlib import import_module

from hwbench.device_kinds import ROCM

_accelerator_of = import_module("hwbench.accelerators").accelerator_of


def is_rocm(spec: str) -> bool:
    return _accelerator_of(spec).kind is ROCM


def is_older_than(spec: str, capability: tuple[int, int]) -> bool:
    return {(7, 0): lacks_triton_support, (8, 0): lacks_bf16}[capability](spec)


def lacks_bf16(spec: str) -> bool:
    return not _accelerator_of(spec).has_bf16


def lacks_triton_support(spec: str) -> bool:
    return not (_accelerator_of(spec).is_host or _accelerator_of(spec).has_triton)
