"""Process-wide settings, which must not leak from one case into another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Switches:
    threads: int
    default_dtype: torch.dtype
    grad_enabled: bool

    @classmethod
    def current(cls) -> "Switches":
        return cls(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled())

    @contextmanager
    def applied(self) -> Iterator[None]:
        found = Switches.current()
        self._set()
        try:
            yield
        finally:
            found._set()

    def _set(self) -> None:
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.default_dtype)
        torch.set_grad_enabled(self.grad_enabled)
