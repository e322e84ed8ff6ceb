"""The hardware benchmarks do the work that they declare, and size it to the device."""

import os
import platform
from types import SimpleNamespace

import pytest
import torch

import hwbench
import hwsuites
from hwbench import Case
from hwbench.accelerators import accelerator_of
from hwbench.hardware.catalogue import find_card
from hwbench.hardware.host import keeping_freed_memory
from hwbench.planning.cases import expand
from hwbench.planning.discovery import load_benchmarks
from hwbench.planning.protocol import REGISTRY
from hwbench.planning.suite_file import grid_of
from hwbench.running.switches import current_switches, switched_to
from hwsuites.hardware import costs, cpu_probes, peak
from hwsuites.hardware.memory import read
from tests.processes import python

load_benchmarks(hwsuites.MODULES)


def checked(name, device, **given):
    """Each case that the device supports, after its check."""
    passed, shared = {}, {}
    for planned in expand(grid_of(REGISTRY[name], given)):
        with switched_to(current_switches()):
            try:
                timed = REGISTRY[name].set_up(Case(planned.axes, device, _shared=shared))
            except NotImplementedError:
                continue
            values = dict(timed.check() or {}) | dict(timed.details)
            passed[planned.variant] = SimpleNamespace(
                timed=timed, threads=torch.get_num_threads(), **values
            )
    return passed


def test_working_sets_reach_from_inside_the_cache_to_far_past_it(any_device):
    sizes = [case.working_set_bytes for case in checked("working_set", any_device).values()]
    assert sizes == sorted(sizes)
    assert sizes[0] * 4 <= accelerator_of(any_device).cache_bytes() <= sizes[-1] / 4


def test_scaling_never_uses_more_threads_than_there_are():
    available = torch.get_num_threads()
    threads = [case.threads for case in checked("bandwidth_scaling", "cpu").values()]
    assert (threads[0], threads[-1], max(threads)) == (1, available, available)


@pytest.mark.parametrize(("count", "passes"), [(32, 1), (1024, 7), (3 * 2**17 + 64, 1)])
def test_the_cpu_reads_every_word_once_a_pass(count, passes):
    words = torch.randint(1 << 30, (count + 32,))[:count]
    assert cpu_probes.bind_read(words, passes)() == passes * sum(words.tolist())


@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs Triton's interpreter")
@pytest.mark.parametrize(("passes", "blocks"), [(1, None), (7, None), (1, 2), (1, 1)])
def test_the_gpu_reads_every_word_once_a_pass_in_the_interpreter(passes, blocks):
    pytest.importorskip("triton")
    from hwsuites.hardware import cuda_probes

    words = torch.randint(1 << 30, (3 * cuda_probes.READ_TILE,))
    totals = cuda_probes.bind_read(words, passes, blocks)()
    assert int(totals.sum()) == passes * sum(words.tolist())
    assert blocks in (None, len(totals))


def test_a_read_that_misses_words_fails_its_check():
    with pytest.raises(AssertionError, match="not every word"):
        read(torch.arange(cpu_probes.STEP + 1)).check()


def test_launches_conversions_and_denormals_pass_their_checks(any_device):
    special = "thread-pool" if any_device == "cpu" else "graph"
    assert list(checked("launch_latency", any_device)) == ["single", "queued", special]
    for case in checked(
        "conversion", any_device, cache="warm" if any_device == "cpu" else "cold"
    ).values():
        assert case.timed.bytes_moved == 6 * case.timed.counts["elements"]
    for op in ("mul", "linear"):
        cases = checked("denormals", any_device, op=op)
        assert len(cases) == 8
        assert cases["fp32 denormal"].flushed_to_zero is False


def test_filling_sets_every_value_or_nine_in_ten(any_device):
    cases = checked("filling", any_device)
    first, second = (cases["existing"].timed.run() for _ in range(2))
    new = cases["new"].timed.run()
    assert first.data_ptr() == second.data_ptr() != new.data_ptr()
    assert new.sum() == cases["new"].timed.counts["elements"]
    assert cases["dropout-mask"].timed.run().mean().item() == pytest.approx(0.9, abs=0.01)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heap is glibc's")
def test_a_new_tensor_faults_its_pages_in_though_the_heap_has_room_for_it():
    resource, new = pytest.importorskip("resource"), checked("filling", "cpu")["new"].timed
    with keeping_freed_memory():
        for _ in range(4):
            new.run()
        new.before()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        new.run()
        # Even huge pages take about 32.
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults >= 30


@pytest.mark.parametrize(("seconds", "calls"), [(0.01, 4), (0.07, 4), (0.2, 2)])
def test_only_a_product_far_over_the_limit_has_fewer_trials(clock, monkeypatch, seconds, calls):
    master = SimpleNamespace(to=lambda _: lambda: clock.spend(seconds))
    monkeypatch.setattr(peak, "_master", lambda *_: master)
    shape = peak.Shape(128, 128, 128)
    assert peak._best_rates([("NN", shape)], "bf16", "cpu") == pytest.approx(
        [shape.flops / seconds]
    )
    assert clock.now == pytest.approx(calls * seconds)


def test_denormal_inputs_are_denormal_and_flushing_them_is_noticed(any_device, monkeypatch):
    def flushing(values, factors, out):
        normal = values.abs() >= torch.finfo(values.dtype).smallest_normal
        return values * factors * normal

    monkeypatch.setattr(costs.torch, "mul", flushing)
    cases = checked("denormals", any_device, op="mul")
    flushed = {name for name, case in cases.items() if getattr(case, "flushed_to_zero", False)}
    assert flushed == {f"{dtype} denormal" for dtype in hwsuites.ITEMSIZES}


@pytest.mark.parametrize("direction", ["to-device", "to-host"])
def test_a_transfer_arrives(any_device, direction):
    for memory in ["pageable"] if any_device == "cpu" else ["pageable", "pinned"]:
        case = Case({"direction": direction, "host_memory": memory}, any_device)
        timed = costs.copy_across(case, 4096)
        timed.check()
        assert timed.bytes_moved == 4096


@pytest.mark.parametrize(("rate", "side"), [(3e8, 128), (3e11, 2048), (9e12, 4096), (1e15, 8192)])
def test_the_peak_product_is_sized_to_the_precisions_speed_in_its_best_layout(
    monkeypatch, rate, side
):
    def fake_rates(choices, *_):
        return [rate if layout == "NT" else rate / 28 for layout, _ in choices]

    monkeypatch.setattr(peak, "_best_rates", fake_rates)
    monkeypatch.setattr(type(accelerator_of("cuda:0")), "set_gemm_mode", lambda *_: None)
    monkeypatch.setattr(peak, "largest_square", peak.largest_square.__wrapped__)
    layout, shape = peak._fastest.__wrapped__("fp16", "reduced", "cuda:0")
    assert (layout, shape[:3]) == ("NT", (side,) * 3)
    assert shape.flops / rate < 0.06


@pytest.mark.parametrize("stall_s", [0.008, 0.016])
@pytest.mark.parametrize("stalled", [{128}, {256}, {128, 256}, {256, 512}, {128, 256, 512, 1024}])
def test_a_stall_at_small_sizes_does_not_pass_for_a_slow_precision(monkeypatch, stall_s, stalled):
    true_rate = 7e10

    def fake_rates(choices, *_):
        ((_, shape),) = choices
        return [shape.flops / (shape.flops / true_rate + stall_s * (shape.m in stalled))]

    monkeypatch.setattr(peak, "_best_rates", fake_rates)
    with switched_to(current_switches()):
        shape, rate = peak.largest_square.__wrapped__("NT", "fp64", "strict", "cpu")
    assert shape.m == 1024
    assert rate > true_rate / 2


def test_a_device_that_slows_under_load_shows_it(clock, monkeypatch):
    rested_at = [0.0]

    def sleep(seconds):
        clock.spend(seconds)
        rested_at[0] = clock.now

    def run():
        clock.spend(0.010 if clock.now - rested_at[0] < 4 else 0.0125)

    monkeypatch.setattr(peak, "time", SimpleNamespace(sleep=sleep, perf_counter=clock))
    metrics, curves = peak.measure_pace(run, tflop=1, seconds=15)
    wanted = {"burst_tflop_per_s": 100, "sustained_tflop_per_s": 80, "sustained_high_pct": 80}
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted)
    assert (curves["tflop_per_s"][0], curves["tflop_per_s"][-1]) == (100, 80)
    assert 15 <= curves["seconds"][-1] < 15.3


SLICE = """version = 1
[settings]
sample_s = 0
min_samples = 6
[[benchmark]]
name = "peak_gemm"
[[benchmark]]
name = "gemm"
op = "linear"
shapes = "64x64x1024"
dtype = ["fp32", "fp16"]
[[benchmark]]
name = "sustained"
seconds = 3
precision = "fp32"
"""


def run_suite(folder, text, device):
    (folder / "suite.toml").write_text(text)
    finished = python(
        "-m", "hwbench", "run", "suite.toml", "--device", device, "--details", cwd=folder
    )
    assert finished.returncode == 0, finished.stderr
    return " ".join(finished.stdout.split()), hwbench.load(folder / "hwbench-runs")


@pytest.mark.slow
def test_a_slice_runs_from_the_command_to_its_plots(any_device, tmp_path):
    shown, cases = run_suite(tmp_path, SLICE, any_device)
    assert set(cases["status"]) == {"ok"}
    assert "fp32 peaks at" in shown
    assert "Emulated fp16 reduced changes 1 of 1 product," in shown
    plots = {path.stem.rpartition("-")[2] for path in tmp_path.glob("*/*.png")}
    assert plots == {"roofline", "precisions", "sustained", "gemm"}

    peaks = cases[cases["benchmark"] == "peak_gemm"].set_index("precision")
    assert list(peaks["baseline"]) == ["fp32"] * 6
    products = cases[cases["benchmark"] == "gemm"]
    emulated, real = (products[products["impl"] == impl] for impl in ("emulated", "torch"))
    assert set(emulated["provenance"]) == {"emulated"}
    assert emulated[["median_ms", "tflop_per_s", "speedup"]].isna().all(axis=None)
    assert (real[["tflop_per_s", "ceiling_pct", "speedup"]] > 0).all(axis=None)
    assert (products["rel_error"] > 0).all()
    assert ("energy_per_step_j" in cases) == (any_device != "cpu")


@pytest.mark.gpu
def test_a_gpus_ceilings_are_near_the_catalogues_and_not_above_them(tmp_path):
    if not (card := find_card(torch.cuda.get_device_name())):
        pytest.skip("this card is not in the catalogue")
    tables = (f'[[benchmark]]\nname = "{name}"\n' for name in ("bandwidth", "peak_gemm"))
    shown, cases = run_suite(
        tmp_path, "version = 1\n[settings]\nsample_s = 1\n" + "".join(tables), "cuda"
    )
    assert "far below" not in shown
    # GeForce cards run above the clock that their figures are for.
    most = 125 if "GeForce" in card.cuda_names[0] else 103
    shares = cases.dropna(subset="vendor_peak_pct").groupby("benchmark")["vendor_peak_pct"].max()
    assert 65 < shares["bandwidth"] <= 103
    assert 50 < shares["peak_gemm"] <= most
    assert (cases["power_w"].dropna() < 1.2 * card.tdp_w).all()
