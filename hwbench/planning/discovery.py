"""Find benchmarks: built-in modules, those that packages announce, and those of `--benchmark`."""

import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from hwbench.errors import InputError, describe, missing_part

ENTRY_POINT_GROUP = "hwbench.benchmarks"


class NotImportedError(InputError):
    """A module of `--benchmark` is there, and raised."""

    def __init__(self, module: str, cause: BaseException) -> None:
        super().__init__(
            f"--benchmark {module}: importing it raised {describe(cause)}. "
            f'Make `python -c "import {module}"` work'
        )
        self.module, self.cause = module, cause


def load_benchmarks(built_in: Iterable[str]) -> list[str]:
    """Import every module that registers benchmarks, and return the names of those that load."""
    modules = list(built_in)
    for module in modules:
        import_module(module)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            import_module(entry.module)
        except Exception as error:
            warnings.warn(f"left out the benchmarks in {entry.module}: {error!r}", stacklevel=2)
        else:
            modules.append(entry.module)
    return modules


def named_module(argument: str) -> str:
    """A module's name, which may be given as the path of its file."""
    path, name = Path(argument.strip()), argument.strip()
    if path.suffix == ".py" or path.name != name:
        here = Path.cwd().resolve()
        whole = path.resolve() if path.is_absolute() else here / path
        parts = whole.relative_to(here).parts if whole.is_relative_to(here) else ()
        name = ".".join(parts).removesuffix(".py").removesuffix(".__init__").removeprefix("src.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"--benchmark {argument}: Python cannot import that name. Give a module such as "
            "benchmarks.softplus, in or below the current folder, with no hyphen in its name"
        )
    return name


def search_from_here() -> None:
    """Put the current folder and its `src` first, for this process and for its workers."""
    folders = [Path.cwd(), Path.cwd() / "src"]
    sys.path[:0] = [str(folder) for folder in folders if folder.is_dir()]


def load_named(modules: Iterable[str], fix: str = "Run this from the folder that holds it") -> None:
    for module in modules:
        try:
            import_module(module)
        except (Exception, SystemExit) as error:
            if missing := missing_part(module, error):
                raise InputError(
                    f"--benchmark {module}: there is no module {missing!r}. {fix}"
                ) from None
            raise NotImportedError(module, error) from None
