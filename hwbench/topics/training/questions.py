"""Two questions that everyone asks of 16-bit training, answered from one task's runs."""

from collections.abc import Iterator

from hwbench.results.numbers import ratio
from hwbench.results.result import DeviceResults
from hwbench.topics.training.advice import NO_EFFECT, Advice, Candidate
from hwbench.topics.training.speeds import speed_of
from hwbench.topics.training.trials import configuration_name

REDUCTION = "Is reduced-precision reduction safe here, and what does it gain?"
SURVIVAL = "How much of fp16's GEMM speed-up survives in a whole training step?"

_NO_PRODUCTS = "This model has no matrix product."
_WORTHWHILE_GEMM = 1.05


def on_reduction(advice: Advice) -> list[str]:
    if _lacks_products(advice):
        return [_NO_PRODUCTS]
    strict = {c.runs.name: c for c in advice.candidates}
    answers = []
    for candidate in advice.candidates:
        if candidate.runs.first.values.get("mode") == "reduced":
            name = configuration_name(candidate.runs.first, without="mode")
            answers.append(f"{name}: {_safety(candidate, strict.get(name))} {_gain(candidate)}")
    return answers or ["Not enough evidence: no run has mode=reduced."]


def _safety(reduced: Candidate, strict: Candidate | None) -> str:
    kind, reason = reduced.verdict
    if strict and reduced.runs.retraces(strict.runs):
        return f"{NO_EFFECT}."
    if strict and strict.verdict.kind == kind == "rejected":
        return "not enough evidence, because it fails in strict mode too."
    answer = {"matches": "safe", "rejected": "not safe", "undecided": "not enough evidence"}[kind]
    return f"{answer} in emulation: {reason}." if reduced.runs.emulated else f"{answer}: {reason}."


def _gain(reduced: Candidate) -> str:
    if reduced.runs.emulated:
        return "It gains nothing on this device, which lacks the switch."
    if (speed := speed_of(reduced.runs, "mode_speedup")) is None:
        return "Its gain is unknown: it has no undisturbed time beside strict mode's."
    gain = "gains" if speed.low > 1 else "loses" if speed.high < 1 else "gains nothing clear"
    return f"It {gain}: {speed} the speed of strict mode."


def on_survival(advice: Advice, device: DeviceResults) -> list[str]:
    if _lacks_products(advice):
        return [_NO_PRODUCTS]
    answers = dict(_survivals(advice, device))
    lacking = "Not enough evidence: that needs fp16 and fp32 both in peak_gemm and in training."
    return list(({"fp16": lacking} | answers).values())


def _survivals(advice: Advice, device: DeviceResults) -> Iterator[tuple[str, str]]:
    peaks = {r.case.variant: r for r in device.passed("peak_gemm") if not r.disturbed}
    for dtype in ("fp16", "bf16"):
        gemm = peaks[dtype].number("speedup") if dtype in peaks else 0
        steps = _over_own_fp32(advice, dtype)
        if not (steps and gemm > 0):
            continue
        chosen, step = max(steps, key=lambda pair: (pair[0].verdict.kind == "matches", pair[1]))
        unproven = "" if chosen.verdict.kind == "matches" else ", which is not shown to match fp32"
        facts = (
            f"its peak GEMM runs at {ratio(gemm)}x the speed of fp32's, and a whole step at "
            f"{ratio(step)}x with {chosen.runs.name}{unproven}"
        )
        if gemm < _WORTHWHILE_GEMM:
            share = "has no GEMM speed-up here"
        elif 1 < step < gemm:
            share = f"keeps {100 * (step - 1) / (gemm - 1):.0f}% of its gain"
        else:
            share = f"keeps {'none' if step <= 1 else 'all'} of its gain"
        yield dtype, f"{dtype} {share}: {facts}."


def _over_own_fp32(advice: Advice, dtype: str) -> list[tuple[Candidate, float]]:
    """Against fp32 with the same optimizer kernel, whose own gain is not the GEMM's."""
    speeds = {c.runs.name: c.speed.median for c in advice.candidates if c.speed}
    pairs = ((c, f"fp32 {c.runs.first.values['impl']}") for c in advice.candidates)
    return [
        (candidate, speeds[candidate.runs.name] / speeds[wide])
        for candidate, wide in pairs
        if candidate.speed and wide in speeds and candidate.runs.name.startswith(dtype)
    ]


def _lacks_products(advice: Advice) -> bool:
    return advice.task.results[0].values.get("workload") == "skip-gram"
