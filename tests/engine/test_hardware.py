import pytest
import torch

from hwbench.accelerators import available_devices
from hwbench.hardware import host as system


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A made-up 64-core Linux host, of which the files are given."""
    monkeypatch.setattr(system, "ROOT", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)

    def build(files, cpus=range(64)):
        monkeypatch.setattr(system, "allowed_cpus", lambda: set(cpus))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return build


V2 = {"proc/self/cgroup": "0::/pod/job", "sys/fs/cgroup/pod/job/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000,
}


@pytest.mark.parametrize(
    ("files", "cpus", "quota", "threads"),
    [
        (V2, 64, None, 64),
        (V2, 4, None, 4),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "400000 100000"}, 64, 4, 4),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "50000 100000"}, 64, 0.5, 1),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 450_000}, 8, 4.5, 4),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1}, 8, None, 8),
    ],
)
def test_threads_respect_quota_and_affinity_and_both_are_recorded(
    host, files, cpus, quota, threads
):
    host(files, range(cpus))
    found = available_devices()[0]
    assert found.threads == threads
    assert (found.details["affinity_cpus"], found.details["quota_cpus"]) == (cpus, quota)


def test_free_memory_respects_a_container(host):
    folder = "sys/fs/cgroup/pod"
    host(V2 | {f"{folder}/memory.max": 3000, f"{folder}/memory.stat": "anon 1000\nfile 1900"})
    assert system.free_host_memory() == 2000


def test_the_cache_is_summed_over_the_allowed_cores_own(host):
    files = {"proc/cpuinfo": "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD  EPYC "}
    for core in range(6):
        for index, (level, size, sharers) in enumerate([(2, "512K", core), (3, "32M", core // 2)]):
            folder = f"sys/devices/system/cpu/cpu{core}/cache/index{index}"
            files |= {f"{folder}/level": level, f"{folder}/size": size}
            files[f"{folder}/type"] = "Unified"
            files[f"{folder}/shared_cpu_list"] = sharers
    host(files, range(4))
    assert system.last_level_cache_bytes() == 64 << 20
    assert system.model_name() == "AMD EPYC (family 25, model 1)"


def test_cache_levels_are_one_cores_data_caches(host):
    files = {}
    caches = [(1, "Data", "48K"), (1, "Instruction", "64K"), (3, "Unified", "32M")]
    for index, (level, kind, size) in enumerate(caches):
        folder = f"sys/devices/system/cpu/cpu2/cache/index{index}"
        files |= {f"{folder}/level": level, f"{folder}/size": size, f"{folder}/type": kind}
        files[f"{folder}/shared_cpu_list"] = 2
    host(files, [2, 3])
    details = available_devices()[0].details
    assert (details["l1_bytes"], details["l3_bytes"]) == (48 << 10, 32 << 20)
