"""The floating-point formats, by the names that suites use."""

import torch
from torch import Tensor

from hwoptim.formats import FORMATS

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, each.torch_name) for name, each in FORMATS.items()
}


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def ulp(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return limits.eps * magnitude.clamp(min=limits.smallest_normal).log2().floor().exp2()
