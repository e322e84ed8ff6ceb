"""The row-wise Adagrad benchmark: its data, its peers, and whether its checks can fail."""

import os
import sys
from importlib.util import find_spec

import pytest
import torch

import hwoptim
from hwbench import Case
from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.tables import device_tables, notes_on
from hwbench.errors import UnavailableError
from hwbench.store.runfile import read_run
from hwoptim import rowwise_adagrad_
from hwsuites.embedding import cases, fbgemm
from hwsuites.embedding.benchmark import rowwise_adagrad
from hwsuites.embedding.updates import Table
from tests.synthetic import made_up, write_run

needs_fbgemm = pytest.mark.skipif(not find_spec("fbgemm_gpu"), reason="needs FBGEMM")


def case_of(impl, device="cpu", **axes):
    usual = {"rows": 4096, "width": 24, "dtype": "fp32", "index_dtype": "int64"}
    usual |= {"indices": "uniform", "decay": "off", "prefetch": "default"}
    return Case(usual | axes | {"impl": impl}, device)


@pytest.mark.parametrize(
    ("impl", "axes"),
    [
        ("hwoptim", {"decay": "on", "indices": "zipf"}),
        ("hwoptim-in-order", {"index_dtype": "int32", "indices": "zipf"}),
        ("torch-sparse", {"indices": "zipf"}),
        pytest.param("fbgemm", {"index_dtype": "int32"}, marks=needs_fbgemm),
        pytest.param("fbgemm", {"decay": "on", "indices": "zipf"}, marks=needs_fbgemm),
    ],
)
def test_right_implementations_pass(any_device, impl, axes):
    timed = rowwise_adagrad(case_of(impl, any_device, **axes))
    assert 0 < timed.check()["rel_error"] < 1e-5
    assert timed.bytes_moved == 4096 * (3 * 4 * 24 + 128)


@needs_fbgemm
@pytest.mark.parametrize("axes", [{"index_dtype": "int32"}, {"decay": "on", "indices": "zipf"}])
def test_fbgemms_bare_kernel_does_the_functions_work(axes):
    timed = rowwise_adagrad(case_of("fbgemm-kernel", **axes))
    assert 0 < timed.check()["rel_error"] < 1e-5
    assert timed.details["rule"] == "in order"


def test_16_bit_rounding_is_not_called_wrong(any_device):
    timed = rowwise_adagrad(case_of("hwoptim-in-order", any_device, dtype="bf16", indices="zipf"))
    assert 1e-4 < timed.check()["rel_error"] < 0.05


@pytest.mark.parametrize("impl", ["torch-sparse", "hwoptim"])
def test_a_hot_row_may_round_as_it_is_summed_but_not_lose_an_entry(any_device, impl):
    # Its hottest row has about 900 entries, and among 512 sums some nearly cancel.
    case = case_of(impl, any_device, rows=9000, width=512, indices="zipf")
    timed, table = rowwise_adagrad(case), cases.shared_table(case)
    assert timed.check()["rel_error"] < 1e-5
    hottest = table.sample_repeats.argmax()
    table.sample_grad[(table.sample_indices == hottest).nonzero()[0]] = 0
    with pytest.raises(AssertionError, match="outside the error bound"):
        timed.check()


def without_the_last(weight, state, indices, grad, **options):
    rowwise_adagrad_(weight, state, indices[:-1], grad[:-1], **options)


def backwards(weight, state, indices, grad, **options):
    rowwise_adagrad_(weight, state, indices.flip(0), grad.flip(0), **options)


def without_decay(*tensors, **options):
    rowwise_adagrad_(*tensors, **options | {"weight_decay": 0})


@pytest.mark.parametrize(
    ("wrong", "decay"), [(without_the_last, "off"), (backwards, "off"), (without_decay, "on")]
)
def test_a_wrong_implementation_fails(monkeypatch, wrong, decay):
    monkeypatch.setattr(hwoptim, "rowwise_adagrad_", wrong)
    with pytest.raises(AssertionError, match="outside the error bound"):
        rowwise_adagrad(case_of("hwoptim-in-order", decay=decay)).check()


@pytest.mark.parametrize("impl", ["random-rows", "sorted-rows"])
def test_a_probe_touches_the_named_rows(any_device, monkeypatch, impl):
    case = case_of(impl, any_device, decay="on", index_dtype="int32")
    rowwise_adagrad(case).check()
    monkeypatch.setattr(cases, "bind_probe", lambda *_, **__: lambda: None)
    with pytest.raises(AssertionError, match="did not touch"):
        rowwise_adagrad(case).check()


@pytest.mark.skipif(
    not (find_spec("triton") and os.environ.get("TRITON_INTERPRET")), reason="needs the interpreter"
)
def test_the_gpu_probe_touches_the_named_rows(monkeypatch):
    from hwsuites.embedding import probe_cpu, probe_cuda

    monkeypatch.setattr(probe_cpu, "bind", lambda *given: probe_cuda.bind(*given[:-1]))
    for impl, decay in (("random-rows", "off"), ("sorted-rows", "on")):
        rowwise_adagrad(case_of(impl, rows=50, decay=decay)).check()


def test_the_indices_follow_their_distributions():
    uniform, zipf = (Table(case_of("", indices=name), 50_000) for name in ("uniform", "zipf"))
    assert uniform.distinct / 50_000 == pytest.approx(0.632, abs=0.01)
    # The harmonic number of 50,000 is 11.4.
    hottest = zipf.indices.bincount().topk(3).values * torch.tensor([1, 2, 3]) / 50_000
    assert hottest.tolist() == pytest.approx([1 / 11.4] * 3, rel=0.1)


def test_a_missing_peer_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu.split_table_batched_embeddings_ops_training", None)
    with pytest.raises(UnavailableError, match="pip install 'fbgemm-gpu-cpu=="):
        rowwise_adagrad(case_of("fbgemm"))


@pytest.mark.parametrize(("generated_s", "stalls"), [(3.0, True), (0.4, False)])
def test_a_stall_is_measured(monkeypatch, generated_s, stalls):
    monkeypatch.setattr(fbgemm, "_backward", lambda *_, force_loop: force_loop)
    monkeypatch.setattr(fbgemm.timeit, "timeit", lambda loop, number: 1 if loop else generated_s)
    monkeypatch.setattr(fbgemm, "generated_over_loop", fbgemm.generated_over_loop.__wrapped__)
    assert rowwise_adagrad(case_of("fbgemm")).details["stalls"] is stalls
    assert "stalls" not in rowwise_adagrad(case_of("fbgemm", decay="on")).details


def test_a_speed_up_over_a_stalling_peer_is_marked(tmp_path):
    def record(impl, **details):
        axes = {**case_of(impl).axes, "cache": "cold"}
        details["baseline"] = "fbgemm default"
        return made_up(
            "rowwise_adagrad", axes, {"speedup": 7.0, "kernel_speedup": 9.0}, details=details
        )

    records = [record("hwoptim", baseline_stalls=True), record("fbgemm", stalls=True)]
    (device,) = latest_by_device([read_run(write_run(tmp_path, records))])
    (table,) = device_tables(device)
    assert {"7.00x*", "9.00x*"} <= set(table.rows[0].cells)
    assert "stalls on this CPU" in " ".join(notes_on(table.results))


@pytest.mark.parametrize("stalls", [False, True])
def test_the_answer_says_what_each_peer_is(cli, tmp_path, stalls):
    def record(impl, metrics, **details):
        axes = {**case_of(impl).axes, "cache": "cold"}
        details["baseline"] = "fbgemm default"
        return made_up("rowwise_adagrad", axes, metrics, details=details)

    records = [
        record("hwoptim", {"speedup": 3.0, "kernel_speedup": 1.25}),
        record("hwoptim-in-order", {"speedup": 4.0, "kernel_speedup": 1.5}),
        record("fbgemm-kernel", {"speedup": 2.0}, stalls=stalls),
    ]
    write_run(tmp_path, records)
    text = " ".join(cli("show", tmp_path).stdout.split())
    assert "RowwiseAdagrad against FBGEMM's whole embedding backward: 3.00x" in text
    assert ("rowwise_adagrad_ against FBGEMM's bare one-thread kernel: 1.50x" in text) != stalls


@pytest.mark.parametrize("stalls", [False, True])
def test_where_fbgemms_generated_code_stalls_the_answer_takes_its_loop(cli, tmp_path, stalls):
    axes = {**case_of("hwoptim").axes, "cache": "cold"}
    details = {"baseline": "fbgemm default", "baseline_stalls": stalls}
    metrics = {"speedup": 3.0, "loop_speedup": 7.0}
    write_run(tmp_path, [made_up("rowwise_adagrad", axes, metrics, details=details)])
    text = " ".join(cli("show", tmp_path).stdout.split())
    assert ("with its plain loop: 7.00x" in text) == stalls
    assert ("embedding backward: 3.00x" in text) != stalls
