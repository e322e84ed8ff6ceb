"""hwoptim under FSDP2 and ZeroRedundancyOptimizer. The checks are in `two_ranks.py`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import environment, python


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_on_two_gloo_ranks(tmp_path):
    env = environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")

    def run(rank):
        return python("-m", "tests.stacks.two_ranks", rank, tmp_path, env=env)

    with ThreadPoolExecutor() as pool:
        ranks = pool.map(run, (0, 1))
    for finished in ranks:
        assert finished.returncode == 0, finished.stderr
        assert len(finished.stdout.split()) == 5
