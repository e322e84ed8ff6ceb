"""Stochastic rounding in torch operations."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hwoptim import layout
from hwoptim.formats import format_of
from hwoptim.noise import mix

_EXPONENT, _SMALLEST_FP16_EXPONENT = 0xFF << 23, (127 - 14) << 23


def noise_like(param: Any, key: Any) -> Tensor:
    """16 random bits for each element, numbered in the order in which a kernel would walk them."""
    if hasattr(param, "to_local"):
        # Replicas of a shard get the same noise, and so stay equal.
        shard, spread = noise_like(param.to_local(), key), (param.device_mesh, param.placements)
        noise: Tensor = type(param).from_local(
            shard, *spread, shape=param.shape, stride=param.stride()
        )
        return noise
    index = torch.arange(param.numel(), device=param.device)
    return noise_at(key, index.as_strided(param.shape, layout.dense_strides(param)))


def noise_at(key: Any, index: Tensor) -> Tensor:
    pairs: Tensor = mix(key + (index >> 1))
    return (pairs >> 16 * (index & 1) & 0xFFFF).int()


def round_stochastically(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """An fp32 value that `dtype` holds exactly: the nearer neighbour is the likelier one."""
    if not format_of(dtype).is_narrow:
        return value
    value = value.float()
    rounded = _by_its_bits(value.detach(), dtype, noise)
    if value.requires_grad or forward_ad._current_level >= 0:
        # As a cast does, it passes the derivative on.
        return rounded + torch.where(value.isfinite(), value - value.detach(), 0.0)
    return rounded


def _by_its_bits(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    bits = value.view(torch.int32)
    if dtype == torch.bfloat16:
        return torch.where(value.isnan(), value, (bits + noise & ~0xFFFF).view(torch.float32))
    assert dtype == torch.float16, f"{dtype} has no stochastic rounding"
    ulp = ((bits & _EXPONENT).clamp(min=_SMALLEST_FP16_EXPONENT) - (10 << 23)).view(torch.float32)
    return torch.copysign(
        torch.floor(value.abs() / ulp + noise.bitwise_right_shift(3) / 2**13) * ulp, value
    )
