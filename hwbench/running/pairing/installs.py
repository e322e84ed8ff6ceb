"""Find what installing the project has put into the environment."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES, all_suffixes
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname


@dataclass
class Install:
    # The top-level modules. A compiled one has no like file in the repository to go by.
    modules: set[str] = field(default_factory=set)
    # By its real path, each file's place from site-packages.
    files: dict[Path, Path] = field(default_factory=dict)
    # By its name, the `module:function` of each console script.
    scripts: dict[str, str] = field(default_factory=dict)


def install_of(repository: Path, packages: Collection[str]) -> Install:
    """Gather the distributions that came from the repository, or are named as its `packages`."""
    install = Install()
    named = (own for name in packages for own in metadata.distributions(name=name))
    # One without a RECORD is an egg-info, which lists the working tree's sources.
    installed = [own for own in named if own.read_text("RECORD")]
    for distribution in installed + _built_from(repository):
        is_editable = _origin_of(distribution).get("dir_info", {}).get("editable")
        # The Python files of an editable install only point at the working tree.
        suffixes = EXTENSION_SUFFIXES if is_editable else all_suffixes()
        for file in distribution.files or []:
            install.files[Path(os.path.realpath(str(file.locate())))] = Path(file)
            name = file.parts[0].partition(".")[0]
            if file.suffix in suffixes and name.isidentifier() and name != "__pycache__":
                install.modules.add(name)
        for script in distribution.entry_points.select(group="console_scripts"):
            install.scripts[script.name] = script.value
    return install


@cache
def _built_from(repository: Path) -> list[metadata.Distribution]:
    def is_from_it(distribution: metadata.Distribution) -> bool:
        origin = _origin_of(distribution)
        folder = Path(url2pathname(urlsplit(origin.get("url", "")).path)).resolve()
        return "dir_info" in origin and folder.is_relative_to(repository)

    return list(filter(is_from_it, metadata.distributions()))


def _origin_of(distribution: metadata.Distribution) -> dict[str, Any]:
    with suppress(ValueError, OSError):
        return dict(json.loads(distribution.read_text("direct_url.json") or "{}"))
    return {}
