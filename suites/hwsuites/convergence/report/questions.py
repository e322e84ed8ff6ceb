"""The reasons behind the advice, and two questions that everyone asks of 16-bit training."""

from collections.abc import Iterator

from hwbench.results.numbers import ratio, size
from hwbench.results.result import DeviceResults
from hwbench.results.speed import LEVEL, NOTABLE_GAIN
from hwsuites.convergence.report import words
from hwsuites.convergence.report.advice import Advice, Candidate
from hwsuites.convergence.report.answer import choice
from hwsuites.convergence.report.rivals import contest
from hwsuites.convergence.report.table import autocast_caveat
from hwsuites.convergence.report.trials import binomial_interval_pct, configuration_name, speed_of

RIVALS = "Does your optimizer reach the same loss sooner?"
REDUCTION = "Is reduced-precision reduction safe here, and what does it gain?"
SURVIVAL = "How much of fp16's GEMM speed-up survives in a whole training step?"

_NO_PRODUCTS = "This model has no matrix product."
_NO_EFFECT = "the switch has no effect: the loss curves equal strict mode's, bit for bit"
VERDICTS = {"rejected": "Rejected", "undecided": "Not enough evidence", "matches": "Matches"}


def reasons_for(advice: Advice, device: DeviceResults) -> list[tuple[str, list[str]]]:
    """Lists of sentences, each with its title."""
    timed = advice.timed_on
    on = f", with its speed on {words.model_name(timed)}" if timed else ""
    every = [_judgement(c, advice) for c in advice.candidates if not c.runs.emulated]
    return [
        ("Use", [choice(advice)]),
        (f"Each recipe{on}", every),
        ("What this rests on", list(caveats(advice, device))),
        *questions_on(advice, device),
    ]


def questions_on(advice: Advice, device: DeviceResults) -> list[tuple[str, list[str]]]:
    rivals = [(RIVALS, list(map(contest, advice.rivals)))] if advice.rivals else []
    return [*rivals, (REDUCTION, on_reduction(advice)), (SURVIVAL, on_survival(advice, device))]


def _judgement(candidate: Candidate, advice: Advice) -> str:
    probable = candidate.probable_speed and f"probably {candidate.probable_speed}"
    facts = [candidate.name, str(candidate.speed or probable or "no speed")]
    facts += [size(candidate.memory)] if candidate.memory > 0 else []
    text = f"{', '.join(facts)}. {VERDICTS[candidate.verdict.kind]}{reason_of(candidate, advice)}"
    remedies = (died.values.get("nan_remedy") for died in candidate.runs.having("non-finite"))
    return f"{text} {next(filter(None, remedies), '')}".rstrip()


def reason_of(candidate: Candidate, advice: Advice) -> str:
    """To follow the verdict. Where several tasks could have decided it, it names the one."""
    where = f" on {words.model_name(candidate.runs.first)}" if len(advice.tasks) > 1 else ""
    return f"{where}: {candidate.verdict.reason}."


def caveats(advice: Advice, device: DeviceResults) -> Iterator[str]:
    is_a_job = words.is_fine_tuning(advice.tasks[0].results[0])
    rates = "the job's learning rate" if is_a_job else "each of 2 learning rates"
    yield (
        "A run matches if its final held-out loss is within 1% of its paired fp32 run's, and "
        f"within 5% of what that run has learnt. A recipe needs 3 seeds at {rates}."
    )
    if (best := advice.best) and best.matches:
        seeds = min(len(runs.results) for runs in best.runs.by_lr())
        _, high = binomial_interval_pct(0, seeds)
        yield (
            f"No NaN in {seeds} seeds rules out only common ones: up to {high:.0f}% of such runs "
            "could still have one (95% interval)."
        )
        yield from filter(None, [autocast_caveat(best.runs.first, device)])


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
        return f"{_NO_EFFECT}."
    if strict and strict.verdict.kind == kind == "rejected":
        return "not enough evidence, because it fails in strict mode too."
    answer = {"matches": "safe", "rejected": "not safe", "undecided": "not enough evidence"}[kind]
    return f"{answer} in emulation: {reason}." if reduced.runs.emulated else f"{answer}: {reason}."


def _gain(reduced: Candidate) -> str:
    if reduced.runs.emulated:
        return "It gains nothing on this device, which lacks the switch."
    if (speed := speed_of(reduced.timed, "mode_speedup")) is None:
        return "Its gain is unknown: it has no undisturbed time beside strict mode's."
    gain = (
        "gains" if speed.beats(LEVEL) else "loses" if LEVEL.beats(speed) else "gains nothing clear"
    )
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
        if gemm < NOTABLE_GAIN:
            share = "has no GEMM speed-up here"
        elif 1 < step < gemm:
            share = f"keeps {100 * (step - 1) / (gemm - 1):.0f}% of its gain"
        else:
            share = f"keeps {'none' if step <= 1 else 'all'} of its gain"
        yield dtype, f"{dtype} {share}: {facts}."


def _over_own_fp32(advice: Advice, dtype: str) -> list[tuple[Candidate, float]]:
    """Against fp32 with the same optimizer kernel, whose own gain is not the GEMM's."""
    speeds = {c.runs.name: c.speed.median for c in advice.candidates if c.speed}
    gains = []
    for candidate in advice.candidates:
        # Where that was not timed, the baseline stands in.
        wide = speeds.get(f"fp32 {candidate.runs.first.values['impl']}", 1.0)
        if candidate.speed and candidate.name.startswith(dtype):
            gains.append((candidate, candidate.speed.median / wide))
    return gains


def _lacks_products(advice: Advice) -> bool:
    return advice.tasks[0].results[0].values.get("workload") == "skip-gram"
