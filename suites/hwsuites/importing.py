"""Find what a user named as `package.module:name`."""

import re
import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from hwbench.errors import InputError, describe, missing_part

# Calls a function in a process that may import torch and the user's code.
Elsewhere = Callable[[Callable[[], Any]], Any]

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def is_import_name(text: str) -> bool:
    return bool(re.fullmatch(f"{_DOTTED}:{_DOTTED}", text))


def import_named(name: str) -> Any:
    """Only for a worker, because a user's module imports torch."""
    from hwbench.running.switches import current_switches, switched_to

    module_name, _, attribute = name.partition(":")
    here = str(Path.cwd())
    sys.path.insert(0, here)
    try:
        # A thread count set on import would otherwise apply to the first case, and to no other.
        with switched_to(current_switches()):
            module = import_module(module_name)
    except (Exception, SystemExit) as error:
        if missing := missing_part(module_name, error):
            raise InputError(
                f"there is no module {missing!r}. Install it, or run from the folder that holds it"
            ) from None
        raise InputError(
            f"importing {module_name} raised {describe(error)}. "
            f'Make `python -c "import {module_name}"` work'
        ) from None
    finally:
        # Last, it still serves the module's later imports, and hides nothing from ours.
        sys.path.remove(here)
        if here not in sys.path:
            sys.path.append(here)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(
            f"{module_name} has no {attribute!r}. Name one of: {', '.join(names[-20:]) or '(none)'}"
        ) from None
