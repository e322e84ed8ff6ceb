"""Find the tensors in a call's arguments, read them without waiting, and put numbers in words."""

import copy
import math
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from hwsuites.floats import DTYPES

FINITE, INFINITE, NAN = range(3)
# The kind of device that this torch was built for, if any. Asking starts none.
ACCELERATOR = torch.accelerator.current_accelerator()
NARROW = (torch.float16, torch.bfloat16)
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_READABLE = {*NARROW, torch.float32, torch.float64}
_ATOMS = {int, float, bool, str, type(None), slice, torch.dtype, torch.device, torch.Size}
_RECORDS = (UserDict, SimpleNamespace, Distribution)
_DEEPEST, _SMALL = 6, 4096


def mapped(change: Callable[[Any], Any], value: Any, kind: type = Tensor, depth: int = 0) -> Any:
    """Copy containers, changing each member of a kind. Anything else is kept as it is."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in _ATOMS or depth > _DEEPEST:
        return value
    if isinstance(value, list | tuple):
        if len(value) > 64 and type(value[0]) in _ATOMS:
            return value
        items = [mapped(change, item, kind, depth + 1) for item in value]
        if type(value) in (list, tuple):
            return type(value)(items)
        return value._make(items) if hasattr(value, "_make") else _rebuilt(value, items)
    if type(value) is dict:
        return {key: mapped(change, item, kind, depth + 1) for key, item in value.items()}
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            twin[key] = mapped(change, item, kind, depth + 1)
        return twin
    if _is_record(value):
        record = copy.copy(value)
        vars(record).update(mapped(change, vars(value), kind, depth + 1))
        return record
    return value


def _rebuilt(value: Any, items: list[Any]) -> Any:
    return value if all(a is b for a, b in zip(value, items, strict=True)) else type(value)(items)


def _is_record(value: Any) -> bool:
    if isinstance(value, type | torch.nn.Module) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, _RECORDS) or is_dataclass(value)


def tensors_in(value: Any, kind: type = Tensor, depth: int = 0) -> list[Any]:
    """List the members that `mapped` would change."""
    if isinstance(value, kind):
        return [value]
    if type(value) in _ATOMS or depth > _DEEPEST:
        return []
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple):
        return tensors_in(vars(value), kind, depth + 1) if _is_record(value) else []
    elif len(value) > 64 and type(value[0]) in _ATOMS:
        return []
    return [found for item in value for found in tensors_in(item, kind, depth + 1)]


def numbers_of(tensor: Tensor) -> Tensor | None:
    """Give the floats that this process holds of it, if there are any."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        # Such as a quantised weight, or the placeholder of a released gradient.
        return None
    if tensor.is_sparse:
        tensor = tensor._values()
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return tensor if is_plain and tensor.dtype in _READABLE and tensor.numel() else None


def badness(tensor: Tensor) -> int:
    """Give NAN if any number is one, and else INFINITE or FINITE. This waits for the device."""
    if (numbers := numbers_of(tensor)) is None:
        return FINITE
    low, high = map(float, numbers.detach().aminmax())
    if math.isnan(low) or math.isnan(high):
        return NAN
    return INFINITE if math.isinf(low) or math.isinf(high) else FINITE


def all_finite(tensors: Iterable[Tensor]) -> bool:
    return not any(map(badness, tensors))


def largest(tensor: Tensor) -> float:
    """Take the largest finite magnitude."""
    return float(tensor.detach().abs().nan_to_num(0, 0, 0).max()) if tensor.numel() else 0.0


def peak_of(tensor: Tensor) -> float:
    """Take the largest magnitude in one pass, where a NaN counts as infinite."""
    real = tensor.abs() if tensor.is_complex() else tensor
    low, high = map(float, real.detach().aminmax()) if real.numel() else (0.0, 0.0)
    return math.inf if math.isnan(low) else max(-low, high)


def is_queued(tensor: Tensor) -> bool:
    """Whether reading it would wait for a device."""
    return ACCELERATOR is not None and tensor.device.type == ACCELERATOR.type


def checksum(tensors: Iterable[Tensor]) -> Tensor:
    """Reduce them to one number, which is not finite if any of theirs is not.

    A sum can also overflow, so `all_finite` has the last word.
    """
    given = (
        t if t.layout is torch.strided and type(t) is Tensor else numbers_of(t) for t in tensors
    )
    parts = [part for part in given if part is not None]
    if not parts:
        return torch.zeros(())
    with torch.no_grad():
        if is_queued(parts[0]):
            norms = torch._foreach_norm([part for part in parts if part.numel()], math.inf)
            return torch.stack([norm.to(parts[0].device) for norm in norms]).float().sum()
        # Every call costs as much as reading a small tensor does.
        small = [part for part in parts if part.numel() < _SMALL]
        sums = [part.sum() for part in parts if part.numel() >= _SMALL]
        joined: Tensor = torch._utils._flatten_dense_tensors([*small, *sums])
        return joined.sum().real


class Reading:
    """Some numbers on their way from a device. The host's are there at once."""

    def __init__(self, numbers: Sequence[Tensor | float]) -> None:
        device = next((n.device for n in numbers if isinstance(n, Tensor) and is_queued(n)), None)
        self._arrival: torch.Event | None = None
        self._row: Any
        if device is None:
            self._row = [float(n.item() if isinstance(n, Tensor) else n) for n in numbers]
            return
        # A copy from the host might wait, and a fill does not.
        parts = (
            n.detach().to(device, torch.float32, True)
            if isinstance(n, Tensor) and is_queued(n)
            else torch.full((), float(n), dtype=torch.float32, device=device)
            for n in numbers
        )
        self._row = torch.stack([part.reshape(()) for part in parts]).to("cpu", non_blocking=True)
        self._arrival = torch.Event(device)
        self._arrival.record(torch.accelerator.current_stream(device))

    @property
    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> list[float]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return list(map(float, self._row))


def format_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def number(value: float) -> str:
    """Write 65,504 in full, and -1e9 as it is typed."""
    if math.isnan(value):
        return "NaN"
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def limit_of(dtype: torch.dtype) -> str:
    return f"{format_name(dtype)}'s {number(torch.finfo(dtype).max)}"


def some_of(marks: Tensor, noun: str) -> str:
    """Write "3 of 64 rows"."""
    return f"{int(marks.sum()):,} of {marks.numel():,} {noun}"
