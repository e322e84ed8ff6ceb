"""The options that every fused optimizer has beyond torch's."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch

from hwoptim.formats import FORMATS, INT8, format_of
from hwoptim.rules import WeightUpdate

DEFAULTS: dict[str, Any] = {
    "state_dtype": None,
    "weight_update": None,
    "seed": None,
    "max_grad_norm": None,
    "offload": False,
    "release_gradients": False,
}
DTYPES = tuple(getattr(torch, each.torch_name) for each in FORMATS.values())
NARROW_DTYPES = tuple(dtype for dtype in DTYPES if format_of(dtype).is_narrow)
STATE_DTYPES = (None, *DTYPES, INT8.name)
StateDtype = torch.dtype | Literal["int8"] | None


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"Invalid {name} {value!r}: use one of {', '.join(map(repr, choices))}")


def checked_seed(seed: object) -> int:
    if seed is not None and type(seed) is not int:
        raise ValueError(f"Invalid seed {seed!r}: use a whole number")
    return seed or 0


def check(option: Callable[[str], Any]) -> None:
    require_choice("state_dtype", option("state_dtype"), STATE_DTYPES)
    require_choice("weight_update", option("weight_update"), (*get_args(WeightUpdate), None))
    checked_seed(option("seed"))
    limit = option("max_grad_norm")
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"Invalid max_grad_norm {limit!r}: use a number above 0, or None")
    if option("offload") and option("weight_update") not in (None, "nearest", "master"):
        raise ValueError("offload=True always keeps master weights: leave weight_update out")
    if option("offload") and option("state_dtype") == INT8.name:
        raise ValueError("offload=True cannot keep 8-bit state: leave one of the two out")
