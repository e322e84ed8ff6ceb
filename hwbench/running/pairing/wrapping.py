"""Tell the witness what a worker loads and starts.

An audit hook would do so too, but would slow every `id()` in a timed call.
"""

import ctypes
import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.machinery import ExtensionFileLoader
from typing import Any

from hwbench.running.pairing import witness
from hwbench.running.pairing.isolation import Tree


def watch_this_process(tree: Tree) -> None:
    """Wrap each way to start or load code. It lasts as long as the process."""
    seen = witness.Witness(str(tree.log))

    def tell(owner: object, name: str, told: Callable[..., None]) -> None:
        if usual := getattr(owner, name, None):

            @wraps(usual)
            def telling(*arguments: Any, **options: Any) -> Any:
                # The call itself reports arguments that are wrong.
                with suppress(TypeError):
                    told(*arguments, **options)
                return usual(*arguments, **options)

            setattr(owner, name, telling)

    def spawned(program: Any, words: Any, variables: Any = None, **_: Any) -> None:
        seen.command(program, words, None, variables)

    tell(ctypes.CDLL, "__init__", lambda _, name, *__, **___: seen.library(name))
    tell(ExtensionFileLoader, "create_module", lambda _, spec: seen.library(spec.origin))
    tell(os, "system", lambda command: seen.command(None, ["sh", "-c", command]))
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        tell(os, name, spawned)

    start = subprocess.Popen._execute_child  # type: ignore[attr-defined]

    def started(process: object, words: Any, program: Any, *rest: Any) -> None:
        *before, folder, variables = rest[:5]
        if variables is not None:
            # A benchmark may give its program an environment of its own.
            variables = {os.fsdecode(name): os.fsdecode(own) for name, own in variables.items()}
            search = [str(tree.aside), *variables.get("PYTHONPATH", "").split(os.pathsep)]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(search)))
        is_one = isinstance(words, str | bytes | os.PathLike)
        words = words if is_one else list(words)
        is_for_a_shell = rest[7]
        told = ["sh", "-c", words if is_one else words[0]] if is_for_a_shell else words
        seen.command(program, told, folder, variables)
        start(process, words, program, *before, folder, variables, *rest[5:])

    subprocess.Popen._execute_child = started  # type: ignore[attr-defined]
