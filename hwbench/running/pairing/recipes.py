"""Name the --build that a copy needs, from the build files that the project has."""

import os
import shlex
from pathlib import Path

from hwbench.running.pairing.copies import BuildError
from hwbench.running.pairing.ignored import stem_of
from hwbench.running.pairing.isolation import Tree

_RECIPES = {
    "setup.py": "python setup.py build_ext --inplace",
    "Makefile": "make",
    # This serves every backend, and puts the built package in the place of its sources.
    "pyproject.toml": "pip install --no-deps --upgrade --target {root} .",
    "CMakeLists.txt": "cmake -B build && cmake --build build",
    "Cargo.toml": "cargo build --release",
    "meson.build": "meson setup build && meson compile -C build",
}


def not_built(tree: Tree, place: Path) -> BuildError:
    """Explain that the cases asked for the stand-in at `place`."""
    cause = f"the cases ask for {place.relative_to(tree.copy)}"
    if tree.build is not None:
        return BuildError(
            tree.name,
            f"{cause}, which --build did not make",
            f"Make it build that file in place, or delete {tree.stand_ins[place]} if it is stale",
        )
    command = _likely_command(tree, place)
    flag = f"--build {shlex.quote(command)}" if command else "--build CMD, with what makes it"
    flag += ", or add the file to git" if place.suffix == ".py" else ""
    return BuildError(
        tree.name, f"{cause}, which is not in git, so each side has to build its own", f"Add {flag}"
    )


def _likely_command(tree: Tree, place: Path) -> str | None:
    """Take the nearest build file above it, and of several one that names it."""
    stem = os.fsencode(stem_of(place))
    root = next((own.parent for own in tree.modules.values() if place.is_relative_to(own)), None)
    is_python = root or len(place.suffixes) > 1
    folders = [own for own in (*place.parents, tree.here) if own.is_relative_to(tree.copy)]
    for folder in folders:
        texts = {n: (folder / n).read_bytes() for n in _RECIPES if (folder / n).is_file()}
        if not (is_python and b"build-backend" in texts.get("pyproject.toml", b"")):
            texts.pop("pyproject.toml", None)
        elif b"scikit_build_core" in (own := texts["pyproject.toml"]) or b"mesonpy" in own:
            texts = {"pyproject.toml": own}
        if texts:
            name = min(texts, key=lambda n: (stem not in texts[n], not is_python and "py" in n))
            target, way = (
                os.path.relpath(root or folder, folder),
                os.path.relpath(folder, tree.here),
            )
            command = _RECIPES[name].format(root=shlex.quote(target))
            return command if way == "." else f"cd {shlex.quote(way)} && {command}"
    return None
