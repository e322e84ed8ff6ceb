"""A Python like that of a GPU machine on which nothing can be installed."""

import os
import re
import site
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from tests.processes import CHECKOUT, environment

# What such machines are known to lack, and then what only the tests' extra brings.
LACKING = {
    *("hwbench-suite", "hatchling", "cattrs", "msgspec", "ruptures", "ray"),
    *("pytest-xdist", "playwright", "pyyaml", "accelerate", "lightning", "transformers"),
}
# Pure Python, and so brought along on PYTHONPATH.
CARRIED = "cattrs"


class Machine:
    """A real environment, of links to this one's packages. What it lacks is simply not there."""

    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.python = folder / "venv" / "bin" / "python"
        self._carried = folder / "carried"
        packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "venv"}))
        self._carried.mkdir()
        for distribution in metadata.distributions():
            name = re.sub(r"[_.]", "-", distribution.name.lower())
            if name not in LACKING or name == CARRIED:
                _link(distribution, self._carried if name == CARRIED else packages)
        # Every process, workers included, then starts with the card that PRETEND_GPU names.
        for name in ("start_up", "pretend_tensors", "pretend_cuda"):
            (packages / f"{name}.py").symlink_to(CHECKOUT / "tests" / "rehearsal" / f"{name}.py")
        (packages / "pretend.pth").write_text("import start_up\n")
        if sys.pycache_prefix:
            # Bytecode is then filed by its source's path, which the links would change.
            own, theirs = (
                Path(f"{sys.pycache_prefix}{p}") for p in (packages, site.getsitepackages()[0])
            )
            own.parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(theirs)

    def environment(self, card="", **variables):
        """Without the source roots, which the command and the script must find by themselves."""
        pretending = {"PRETEND_GPU": card, "TRITON_INTERPRET": "1"} if card else {}
        own = {"PYTHONPATH": os.fspath(self._carried), "CUDA_VISIBLE_DEVICES": ""}
        return environment() | own | pretending | variables


def _link(distribution, folder):
    for top in {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(distribution.locate_file(top))
