"""What the rows of steps and of commands have in common."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import hwoptim
from hwbench.timing.clocks import Action
from tests.processes import CHECKOUT, SOURCE_ROOTS


class Checkout:
    """A version of the project. Its hwoptim shares this process, and so torch's threads."""

    def __init__(self, folder: Path) -> None:
        self.roots = [folder.resolve() / root.relative_to(CHECKOUT) for root in SOURCE_ROOTS]
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def imported(self) -> Iterator[ModuleType]:
        """Make the name hwoptim mean this version, also for what a step imports late."""
        if Path(hwoptim.__file__).parents[1] in self.roots:
            yield hwoptim
            return
        usual, path = _swap_hwoptim(self._modules), sys.path
        sys.path = [*map(str, self.roots), *path]
        try:
            yield import_module("hwoptim")
        finally:
            self._modules, sys.path = _swap_hwoptim(usual), path


def _swap_hwoptim(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.startswith("hwoptim")]
    taken = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return taken


class Work(NamedTuple):
    run: Action
    # Goes before each call, untimed.
    prepare: Action = lambda: None
    label: str = ""
    bytes_moved: int = 0


class Row(NamedTuple):
    name: str
    ours: Callable[[Checkout], Work]
    peer: Callable[[], Work] | None = None
    # It is given the bytes that our work moves.
    ceiling: Callable[[int], Work] | None = None
    # The states of the processor's cache. A whole process has none to choose.
    caches: tuple[str, ...] = ()
    is_long: bool = False
