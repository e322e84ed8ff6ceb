import os
from subprocess import CompletedProcess

import pytest
import torch

from hwbench.cli.app import main

# Read when Triton is imported. Without a GPU its kernels then run, slowly, on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Call the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["hwbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return CompletedProcess(arguments, ending.value.code, *capsys.readouterr())

    return call
