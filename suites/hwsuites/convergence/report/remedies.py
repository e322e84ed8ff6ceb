"""The way to keep a model that overflows fp16, once it has been tried."""

from collections.abc import Iterator, Sequence
from functools import partial

from hwbench.results import common
from hwbench.results.result import Result, ids_of
from hwbench.results.statement import Section, Statement
from hwbench.wording import counted, listed
from hwsuites.convergence.recipes import GUARDED
from hwsuites.convergence.report import words
from hwsuites.convergence.report.evidence import worst_excess_pct
from hwsuites.convergence.report.trials import Runs
from hwsuites.convergence.snippet import code_for


def remedy_among(results: Sequence[Result]) -> Iterator[Statement]:
    """`results` are the screening and the runs of one job. The fullest evidence speaks."""
    results = [result for result in results if not common.has_unknown_rule(result)]
    guarded = [result for result in results if "fp32_modules" in result.values]
    trained = Runs([result for result in guarded if "outcome" in result.values])
    failed = [result for result in guarded if result.number("nonfinite")]
    failed += trained.having("diverged")
    mended = [result for result in results if "remedy_modules" in result.values]
    mended.sort(key=lambda result: (result not in failed, "outcome" not in result.values))
    if guarded and not failed:
        first, grounds = guarded[0], trained.results or guarded[:1]
        trial = "its first steps stay finite"
        if trained.numbers("loss_excess_pct"):
            runs = counted(len(trained.results), "run")
            trial = f"{runs} ended within {worst_excess_pct(trained):.2f}% of fp32's loss"
        modules = str(first.values["fp32_modules"])
        text = f"Keep {listed(modules.split())} in fp32, under fp16 autocast with GradScaler."
        text += f" Tried: {trial}."
    elif mended:
        first, grounds = mended[0], mended[:1]
        modules, text = str(first.values["remedy_modules"]), str(first.values.get("nan_remedy"))
    else:
        return
    recipe = words.recipe_of(first) | {"recipe": GUARDED, "fp32_modules": modules}
    text = f"To train in fp16: {text[0].lower()}{text[1:]}"
    yield Statement(
        Section.OR, text, rank=1, results=tuple(ids_of(grounds)), code=partial(code_for, recipe)
    )
