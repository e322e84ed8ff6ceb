"""`--ray`, on a real cluster of this machine. Its hosts and GPUs are stand-ins."""

import shlex
import sys

import pytest

from tests.fleet.loopback import VARIABLES, Cluster

pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters need Linux")


@pytest.fixture
def cluster(site):
    made = Cluster(site.environment())
    yield made
    made.close()


@pytest.mark.slow
def test_a_lost_node_costs_only_its_unfinished_cases_and_they_are_finished_later(site, cluster):
    cluster.add("alder")
    cluster.add("birch", gpus=2)
    holds = [site.folder / f"hold-{name}" for name in ("alder", "birch")]
    for hold in holds:
        hold.touch()
    process = site.start("suite.toml", "--ray", cluster.address, HWBENCH_TOLD="so", **VARIABLES)
    # Both nodes are at work at once, and their records arrive while they still are.
    site.wait_for_records(process, [1, 1, 1])
    before = {path: path.read_bytes() for path in site.runs()}
    assert {run.in_plan_order()[0].details["told"] for run in site.runs().values()} == {"so"}
    cluster.kill("birch")
    for hold in holds:
        hold.unlink()

    finished = site.finish(process)
    assert finished.returncode == 1
    assert "node birch was lost" in finished.stderr
    assert finished.stdout.count("3 of 4 cases have not run") == 2
    pending = {run.header.device.spec: len(run.pending) for run in site.runs().values()}
    assert pending == {"cpu": 0, "cuda:0": 3, "cuda:1": 3}
    assert [run.header.device.id for run in site.runs().values()][1:] == ["birch0", "birch1"]

    cluster.add("birch", gpus=2)
    advice = shlex.split(finished.stderr.rpartition("To go on: hwbench run")[2])
    resumed = site.finish(site.start(*advice, **VARIABLES))
    assert resumed.returncode == 0, resumed.stderr
    assert site.runs().keys() == before.keys()
    for path, run in site.runs().items():
        assert path.read_bytes().startswith(before[path])
        text = path.read_text()
        assert text.count('"kind":"case"') == 4
        assert "127.0.0.1" not in text
        for record in run.records.values():
            assert (record.status, record.details["on"]) == ("ok", run.header.device.spec)
            assert not record.details.get("with_ray")
