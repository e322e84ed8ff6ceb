"""Start Python in a new process, with the checkout's packages on its path."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
SOURCE_ROOTS = [CHECKOUT / root for root in ("", "optimizers", "suites", "dashboards")]


def environment(*first_on_path, **variables):
    path = [*first_on_path, *SOURCE_ROOTS, *filter(None, [os.environ.get("PYTHONPATH")])]
    only_ours = ("TRITON_INTERPRET", "PYTEST_XDIST_WORKER", "COLUMNS")
    inherited = {name: value for name, value in os.environ.items() if name not in only_ours}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, path))} | variables


def python(*arguments, env=None, cwd=None, timeout=400):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=env or environment(), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def output_of(code, *arguments, **options):
    finished = python("-c", code, *arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
