from types import SimpleNamespace

import pynvml
import pytest
import torch

from hwbench.hardware import cpu, device, limits

GIB = 1 << 30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A made-up 64-core Linux host, of which the files are given."""
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)

    def build(files, cpus=range(64)):
        monkeypatch.setattr(limits, "allowed_cpus", lambda: set(cpus))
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
    found = device.available_devices()[0]
    assert found.threads == threads
    assert (found.details["affinity_cpus"], found.details["quota_cpus"]) == (cpus, quota)


def test_free_memory_respects_a_container(host):
    folder = "sys/fs/cgroup/pod"
    host(V2 | {f"{folder}/memory.max": 3000, f"{folder}/memory.stat": "anon 1000\nfile 1900"})
    assert limits.free_host_memory() == 2000


def test_the_cache_is_summed_over_the_allowed_cores_own(host):
    files = {"proc/cpuinfo": "cpu family\t: 25\nmodel\t\t: 1\nmodel name\t: AMD  EPYC "}
    for core in range(6):
        for index, (level, size, sharers) in enumerate([(2, "512K", core), (3, "32M", core // 2)]):
            folder = f"sys/devices/system/cpu/cpu{core}/cache/index{index}"
            files |= {f"{folder}/level": level, f"{folder}/size": size}
            files[f"{folder}/shared_cpu_list"] = sharers
    host(files, range(4))
    assert cpu.last_level_cache_bytes() == 64 << 20
    assert cpu.model_name() == "AMD EPYC (family 25, model 1)"


@pytest.fixture
def nvml(monkeypatch):
    """One visible card, which is the second of two to NVML. An answer may be an error code."""
    properties = SimpleNamespace(name="NVIDIA H100", uuid="bbb", major=9, minor=0)
    vars(properties).update(
        total_memory=80 * GIB, multi_processor_count=132, L2_cache_size=50 << 20
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)

    def answer(name, *by_card):
        def query(card=0, *_):
            if isinstance(by_card[card], pynvml.NVMLError):
                raise by_card[card]
            return by_card[card]

        monkeypatch.setattr(pynvml, name, query)

    def by_uuid(uuid):
        if uuid not in ("GPU-aaa", "GPU-bbb"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return int(uuid == "GPU-bbb")

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    answer("nvmlInit", None)
    answer("nvmlSystemGetDriverVersion", "580.1")
    answer("nvmlDeviceGetPowerManagementLimit", 350_000, 700_000)
    return answer


def test_a_gpus_identity_comes_from_the_card_with_its_uuid(nvml):
    gpu = device.available_devices()[1]
    assert (gpu.spec, gpu.device_class) == ("cuda:0", "NVIDIA H100, 80 GiB, 132 SMs, 700 W")
    assert (gpu.cache_bytes, gpu.details["driver"]) == (50 << 20, "580.1")
    assert "bbb" not in repr(gpu)


@pytest.mark.parametrize(("reasons", "throttled"), [(0, False), (0x1 | 0x2, False), (0x4, True)])
def test_only_limits_count_as_throttling_under_either_name_of_the_query(nvml, reasons, throttled):
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    nvml("nvmlDeviceGetCurrentClocksEventReasons", missing, missing)
    nvml("nvmlDeviceGetCurrentClocksThrottleReasons", 0x40, reasons)
    assert device.card_of("cuda:0").throttled() is throttled


def test_an_unsupported_field_is_missing_and_the_rest_goes_on(nvml):
    unsupported = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    nvml("nvmlDeviceGetPowerManagementLimit", 350_000, unsupported)
    nvml("nvmlDeviceGetClockInfo", 210, 1980)
    gpu = device.available_devices()[1]
    assert (gpu.device_class, gpu.details["power_limit_w"]) == (
        "NVIDIA H100, 80 GiB, 132 SMs",
        None,
    )
    assert device.card_of("cuda:0").sm_clock_mhz() == 1980


def test_a_missing_driver_stops_nothing(nvml):
    nvml("nvmlInit", pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED))
    card = device.card_of("cuda:0")
    assert (card.power_limit_w(), card.throttled(), card.driver_version()) == (None, None, None)
