"""The answer that `run`, `show` and `advise` lead with."""

import math
import re
from dataclasses import replace

import pytest

from hwbench.analysis.latest import names_of, plain_name
from hwbench.cli import terminal
from hwbench.store.schema import Device
from tests.page.fleet import everything, hardware, timed, with_metrics, write_night
from tests.processes import CHECKOUT
from tests.synthetic import step_record, write_run
from tests.training.made_up import tried

ZEN_5 = "AMD EPYC (family 26, model 2), 2 threads"


def whole_run():
    return [
        *(record for record in everything() if record.benchmark != "convergence"),
        *tried("fp32", 1),
        *tried("bf16-autocast", 2, memory=90e6),
        *tried("bf16-stochastic", 2.02, "hwoptim", memory=50e6),
        *tried("bf16", 2.1, excesses=(7, 8, 9)),
        *tried("fp16", 2.1, excesses=[math.nan] * 3),
    ]


def assert_one_screen(text, width=100):
    lines = text.splitlines()
    assert len(lines) <= 40
    # A path or a command stays in one piece, so that it can be copied.
    prose = [line for line in lines if not line.startswith(("Details: ", "Page: "))]
    assert max(map(len, prose)) <= width


@pytest.mark.parametrize("command", ["show", "advise"])
def test_one_screen_says_what_to_use_what_to_avoid_and_how_sure_that_is(cli, tmp_path, command):
    write_night(tmp_path / "runs", ZEN_5, whole_run())
    text = cli(command, "runs").stdout
    assert_one_screen(text)
    assert text.startswith("AMD EPYC, Zen 5, 2 cores\nUse        bf16 autocast + torch's fused")
    for said in (
        "2.00x as fast as fp32 (1.94–2.06), 10% less memory",
        'with torch.autocast("cpu", torch.bfloat16):',
        "pure fp16 (just model.half()): NaN at step 7 in 6 of 6 runs (overflow)",
        "pure bf16 (just model.bfloat16()): the loss ends 8.0% above fp32's",
        "50% less memory, the same loss. Its code is under --details.",
        "Reduction Does not matter here",
        "Memory: 50.0 GB/s. Peak TFLOP/s: fp32 0.250, fp16 1.00, bf16 1.00.",
        "Page: make it with hwbench dashboard runs",
    ):
        assert said in " ".join(text.split())
    assert len(re.findall(r"(?m)^Next +hwbench ", text)) == 1


@pytest.mark.parametrize("count", [2, 4, 5, 40])
def test_any_number_of_devices_fits_one_screen(cli, tmp_path, count):
    for number in range(count):
        write_night(tmp_path / "runs", f"Card {number:02}", whole_run())
    text = cli("show", "runs").stdout
    assert_one_screen(text)
    assert "Card 00\nUse " in text
    assert "show --select device=NAME" in text
    prose = " ".join(text.split())
    assert prose.count(" Use ") == prose.count("checked only on a toy model")
    assert "How sure" in text or "Reduction" not in text
    one = cli("show", "runs", "--select", "device=card 01").stdout
    assert "import torch" in one
    assert "hwbench show runs --select 'device=card 01' --details" in one


@pytest.mark.slow
def test_the_recorded_runs_fit_one_screen(cli):
    assert_one_screen(cli("show", CHECKOUT / "results").stdout)


@pytest.mark.parametrize("width", [80, 100])
def test_the_details_follow_the_answer_and_fit_the_terminal(cli, tmp_path, monkeypatch, width):
    monkeypatch.setattr(terminal.stdout, "_width", width)
    write_night(tmp_path / "runs", ZEN_5, everything())
    text = cli("show", "runs", "--details").stdout
    assert text.splitlines()[1].startswith("Use ")
    tables = text.partition("Page: ")[2]
    assert max(map(len, tables.splitlines())) <= width
    header = next(line for line in tables.splitlines() if " outcome " in line)
    assert {"loss", "speed"} <= set(header.split())


def test_select_narrows_the_tables_in_any_letter_case(cli, tmp_path):
    write_night(tmp_path / "runs", ZEN_5, everything())
    text = cli("show", "runs", "--select", "DTYPE=BF16", "--select", "shapes=gpt2").stdout
    assert re.findall(r"(?m)^adamw \S+ \S+", text) == ["adamw gpt2 bf16"]
    assert "Use " not in text


@pytest.mark.parametrize(
    ("selections", "message"),
    [
        (["dtype"], "write it as in --select dtype=fp32,bf16"),
        (["dtpye=bf16"], "did you mean 'dtype'"),
        (["dtype=fp8"], "fp32"),
        (["device=H100"], "They are: AMD EPYC, Zen 5, 2 cores"),
        (["benchmark=bandwidth", "dtype=bf16"], "no case has all of"),
    ],
)
def test_a_bad_selection_is_explained(cli, tmp_path, selections, message):
    write_night(tmp_path / "runs", ZEN_5, everything())
    refused = cli("show", "runs", *(f"--select={each}" for each in selections))
    assert refused.returncode == 2
    assert message in refused.stderr


def test_a_slow_precision_is_to_be_avoided(cli, tmp_path):
    peaks = [r for r in hardware(1) if r.benchmark == "peak_gemm"]
    peaks[1].metrics["speedup"] = replace(peaks[1].metrics["speedup"], value=0.125)
    write_night(tmp_path, "A", peaks)
    assert re.search(
        r"Avoid +fp16 matmuls, under autocast too: 8.0x slower", cli("show", tmp_path).stdout
    )


@pytest.mark.parametrize(("speedup", "is_avoided"), [(0.5, False), (0.125, True)])
def test_a_disturbed_peak_must_be_far_slower_to_be_avoided(cli, tmp_path, speedup, is_avoided):
    peaks = [r for r in hardware(1) if r.benchmark == "peak_gemm"]
    peaks[1] = with_metrics(peaks[1], speedup=speedup, cpu_wait_pct=50)
    write_night(tmp_path, "A", peaks)
    assert ("fp16 matmuls" in cli("show", tmp_path).stdout) == is_avoided


def test_a_users_optimizer_that_fails_one_case_is_not_said_to_pass(cli, tmp_path):
    wrong = step_record("my:Opt", dtype="fp16", status="wrong", reason="off by one", metrics={})
    write_run(tmp_path, [step_record("my:Opt"), wrong])
    text = " ".join(cli("show", tmp_path).stdout.split())
    assert "my:Opt fails 1 of 2 cases. Where it passes, it has 2.00x" in text


def test_a_probe_never_wins_and_a_stalled_peer_is_not_beaten(cli, tmp_path):
    def update(impl, width, speedup, dtype="fp32", **details):
        axes = {"width": width, "dtype": dtype, "impl": impl, "prefetch": "default"}
        gains = {f"speedup{end}": speedup for end in ("", "_low", "_high")}
        return timed("rowwise_adagrad", axes, 9, gains, baseline="fbgemm default", **details)

    stalled = update("hwoptim", 24, 30, baseline_stalls=True)
    records = [update("fbgemm", 16, 1), update("hwoptim", 16, 3), update("random-rows", 16, 6)]
    write_run(tmp_path, [*records, stalled, update("hwoptim", 16, 15, "fp16")])
    answer = " ".join(cli("show", tmp_path).stdout.partition("Next")[0].split())
    assert "whole embedding backward: 3.00x its speed in fp32, over 1 case." in answer
    assert "random-rows" not in answer


def test_a_failure_is_part_of_the_answer(cli, tmp_path):
    write_run(tmp_path, [step_record(status="wrong", reason="off by one", metrics={})])
    assert re.search(r"Problems +1 case failed: .*off by one", cli("show", tmp_path).stdout)


@pytest.mark.parametrize(
    ("device_class", "name"),
    [
        ("AMD EPYC 7B13 (family 25, model 1), 1 thread", "AMD EPYC 7B13, Zen 3, 1 core"),
        (
            "AMD EPYC 9654 96-Core Processor (family 25, model 17), 8 threads",
            "AMD EPYC 9654, Zen 4, 8 cores",
        ),
        (
            "Intel(R) Xeon(R) Platinum 8480+ (family 6, model 143), 16 threads",
            "Intel Xeon Platinum 8480+, Sapphire Rapids, 16 cores",
        ),
        ("New (family 99, model 1), 2 threads", "New (family 99, model 1), 2 cores"),
        ("NVIDIA A10, 24 GiB, 72 SMs, 150 W", "NVIDIA A10"),
    ],
)
def test_a_device_has_a_name_that_a_person_would_use(device_class, name):
    assert plain_name(device_class) == name


def test_a_name_keeps_what_tells_two_cards_apart():
    twins = [f"H100, 80 GiB, 132 SMs, {watts} W" for watts in (350, 700)]
    assert names_of([Device(name, "0", "cuda:0", 1, None, 1) for name in twins]) == twins


def test_a_later_run_of_our_kernels_alone_does_not_change_the_advice(cli, tmp_path):
    for name in ("*-ca789c.jsonl", "*-2e201b.jsonl"):
        (run,) = (CHECKOUT / "results").glob(name)
        (tmp_path / run.name).write_bytes(run.read_bytes())
    assert "fp32 + torch's fused AdamW. No safe option" in cli("show", tmp_path).stdout
