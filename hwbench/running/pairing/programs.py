"""Give a copy its own console scripts, and a witness for each Python that a benchmark starts."""

import ast
import configparser
import os
import py_compile
import re
import shlex
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hwbench.running.pairing import isolation, witness
from hwbench.running.pairing.ignored import is_program, write_program
from hwbench.running.pairing.isolation import Tree

_DECLARATION = re.compile(r"^\s*(\w[\w.+-]*)\s*=\s*([\w.]+) *: *([\w.]+)", re.MULTILINE)


def equipped(tree: Tree) -> Tree:
    """Write what `variables_for` points at. Returns the tree with its programs."""
    (folder := tree.aside / "bin").mkdir(parents=True, exist_ok=True)
    _write_witness(tree)
    installed = "\n".join(f"{name} = {own}" for name, own in tree.install.scripts.items())
    declarations = _DECLARATION.findall("\n".join([installed, *_declarations(tree)]))
    scripts = {name: f"{module}:{function}" for name, module, function in declarations}
    for name, target in scripts.items():
        write_program(folder / name, _script(*target.split(":")))
    files = (
        path for path in tree.copy.rglob("*") if ".git" not in path.parts[len(tree.copy.parts) :]
    )
    own = {path.name: path for path in files if is_program(path)}
    # `scripts` in setup.py installs copies of the repository's programs.
    for place in tree.install.files.values():
        if place.parts[0] == ".." and place.name in own and not (folder / place.name).exists():
            (folder / place.name).symlink_to(own[place.name])
    return replace(tree, scripts=scripts, programs=frozenset(own))


def variables_for(tree: Tree) -> dict[str, str]:
    """Return the environment variables of a side's worker."""
    variables = isolation.variables_for(tree)
    folders = variables.get("PATH", os.defpath).split(os.pathsep)
    # With them, a revision would find the programs that only the working tree has.
    kept = [own for own in folders if not (Path(own).is_absolute() and tree.is_users(Path(own)))]
    return variables | {
        "PATH": os.pathsep.join([str(tree.aside / "bin"), *kept]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tree.aside), variables["PYTHONPATH"]])),
    }


def _write_witness(tree: Tree) -> None:
    folders = f"{tree.original}{os.sep}", f"{tree.copy}{os.sep}"
    names = tree.modules.keys() - sys.stdlib_module_names
    roots = {name: str(tree.modules[name].parent) for name in names}
    call = f"watch{(str(tree.log), folders, roots, set(tree.installed))!a}\n"
    (file := tree.aside / "sitecustomize.py").write_text(Path(witness.__file__).read_text() + call)
    with suppress(py_compile.PyCompileError, OSError):
        py_compile.compile(str(file), doraise=True)


def _script(module: str, function: str) -> str:
    start = f"#!{sys.executable}"
    if " " in start or len(start) > 127:
        # No first line can name that path. The second line is a command to sh, and text to Python.
        start = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} \"$0\" \"$@\"\n' '''"
    imported = f"import sys\nfrom {module} import {function.partition('.')[0]}"
    return f"{start}\n{imported}\nif __name__ == '__main__':\n    sys.exit({function}())\n"


def _declarations(tree: Tree) -> Iterator[str]:
    """Yield the text that declares the console scripts, as lines of `name = module:function`."""
    above = (own for place in tree.modules.values() for own in place.parents[:2])
    for folder in sorted({tree.copy, *above}, reverse=True):
        if folder.is_relative_to(tree.copy):
            for read in (_in_setup_py, _in_setup_cfg, _in_pyproject):
                with suppress(OSError, ValueError, SyntaxError, configparser.Error):
                    yield from read(folder)


def _in_pyproject(folder: Path) -> Iterator[str]:
    tables = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))
    for table in (tables.get("tool", {}).get("poetry", {}), tables.get("project", {})):
        with suppress(AttributeError):
            yield from (f"{name} = {own}" for name, own in table.get("scripts", {}).items())


def _in_setup_cfg(folder: Path) -> Iterator[str]:
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(folder / "setup.cfg", encoding="utf-8")
    yield parser.get("options.entry_points", "console_scripts", fallback="")


def _in_setup_py(folder: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse((folder / "setup.py").read_bytes())):
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and key.value == "console_scripts":
                    texts = (own for own in ast.walk(value) if isinstance(own, ast.Constant))
                    yield from (str(own.value) for own in texts)
