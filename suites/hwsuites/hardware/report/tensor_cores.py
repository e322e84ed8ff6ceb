"""Tensor cores: which generation's arithmetic a card has, and what each emulated one costs."""

from collections.abc import Iterator

from hwbench.grouping import grouped
from hwbench.results import common
from hwbench.results.chart import Axis, Chart, Point, Series
from hwbench.results.columns import Column, metric_column, text_cell
from hwbench.results.report import Report
from hwbench.results.result import DeviceResults, Result
from hwbench.results.specs import unjudged
from hwbench.results.statement import Priority, Section, Statement
from hwbench.store.schema import Declaration
from hwbench.wording import counted, listed
from hwsuites.convergence.report import words
from hwsuites.convergence.report.trials import Runs, on_the_others

PROBE_METRICS = {
    "block_terms": unjudged("", "neither", "N", "Products that are added in one step.", ".0f"),
    "kept_bits": unjudged(
        "bits", "neither", "F", "Bits of each term that are kept below the largest one.", ".0f"
    ),
    "chained_pct": unjudged(
        "%",
        "neither",
        "chained",
        "Results of 64 terms that equal the emulation's bit for bit. Under 100%, the library "
        "orders its instructions in another way.",
        ".1f",
    ),
}
_UNKNOWN = "unknown"
_ERROR = "accumulation_error"
_MODES = {
    "fast-accumulation": " with fast accumulation",
    "16-bit-accumulation": " with fp16 accumulation",
    "reduced": " with reduced-precision reduction",
}


def _arithmetic(device: DeviceResults) -> Iterator[Statement]:
    """Say what the probe found on a real card."""
    if not (probed := device.passed("tensor_cores")):
        return
    alike = grouped(
        probed, lambda result: (result.values.get("block_terms"), result.values.get("kept_bits"))
    )
    facts = "; ".join(
        f"{', '.join(result.case.variant for result in results)}: "
        + (f"N = {terms:.0f}, F = {bits:.0f}" if terms else "no fused sum")
        for (terms, bits), results in alike.items()
    )
    first, *others = (str(result.values.get("generations")).split(" or ") for result in probed)
    shared = [name for name in first if name != _UNKNOWN and all(name in each for each in others)]
    if shared:
        text = f"Its tensor cores have the arithmetic of {' or '.join(shared)} ({facts})."
        text += f' gpu="{shared[0]}" emulates it.'
    else:
        text = f"Its matrix units have no arithmetic that hwbench knows ({facts})."
    yield Statement(text, Section.HARDWARE, Priority.DETAIL).based_on(*probed)


def _emulated_products(device: DeviceResults) -> list[Result]:
    products = filter(common.emulates_a_card, device.passed("gemm"))
    return [result for result in products if result.number(_ERROR) >= 0]


def _format_and_mode(result: Result) -> tuple[str, str]:
    return common.precision(result), str(result.values.get("mode"))


def _errors(device: DeviceResults) -> Iterator[Statement]:
    """State each format's and mode's error at its longest sum, the largest error first."""
    found = []
    for (format, mode), results in grouped(_emulated_products(device), _format_and_mode).items():
        longest = max(result.number("k") for result in results)
        cards = {str(r.values["gpu"]): r for r in results if r.number("k") == longest}
        worst = max(cards.values(), key=lambda result: result.number(_ERROR))
        alike = grouped(cards.items(), lambda pair: f"{pair[1].number(_ERROR):.1e}")
        errors = (f"{error} on {listed([*dict(pairs)])}" for error, pairs in alike.items())
        text = f"Emulated {format}{_MODES.get(mode, '')}, K = {longest:,.0f}: "
        text += f"the sums' relative error is {'; '.join(errors)}."
        if (quantising := worst.number("quantisation_error")) > 0:
            text += f" Quantising costs {quantising:.1e}."
        found.append((worst.number(_ERROR), Statement(text).based_on(*cards.values())))
    for place, (_, finding) in enumerate(sorted(found, key=lambda pair: -pair[0])):
        priority = Priority(min(Priority.MAIN + place, Priority.ASIDE))
        yield finding.placed(Section.REDUCTION, priority)


def _training(device: DeviceResults) -> Iterator[Statement]:
    runs = list(filter(common.emulates_a_card, device.passed("convergence")))
    if not runs:
        return
    models = listed(list(dict.fromkeys(map(words.short_model_name, runs))))
    cards = counted(len({result.values["gpu"] for result in runs}), "emulated generation")
    matching = Runs(Runs(runs).having("matches"))
    text = f"On {cards}, {len(matching.results)} of {len(runs)} runs of {models} match fp32"
    if excesses := matching.numbers("loss_excess_pct"):
        text += f", ending {min(excesses):+.2f}% to {max(excesses):+.2f}% from its loss"
    text += f".{on_the_others(runs, words.recipe_name)}"
    yield Statement(text, Section.REDUCTION, Priority.MAIN).based_on(*runs)


def _findings(device: DeviceResults) -> Iterator[Statement]:
    yield from _training(device)
    yield from _errors(device)
    yield from _arithmetic(device)


def _generations(device: DeviceResults) -> Iterator[Chart]:
    products = sorted(_emulated_products(device), key=lambda result: result.number("k"))
    gpus = list(dict.fromkeys(result.values["gpu"] for result in products))
    errors = [error for result in products if (error := result.number(_ERROR)) > 0] or [1]
    limits = min(errors) / 2, 2 * max(errors)
    for kind, results in grouped(products, _format_and_mode).items():
        by_gpu = grouped(results, lambda result: result.values["gpu"]).values()
        # Generations that add alike would hide each other, so they share a line.
        alike = grouped(by_gpu, lambda rs: tuple((r.number("k"), r.number(_ERROR)) for r in rs))
        series = []
        for curve, members in alike.items():
            names, sources = [rs[0].values["gpu"] for rs in members], zip(*members, strict=True)
            points = [Point(*at, rs, rs[0].label) for at, rs in zip(curve, sources, strict=True)]
            turn = gpus.index(names[0])
            series.append(Series(", ".join(names), points, colour=turn, marker=turn, line="solid"))
        yield Chart(
            "generations",
            "Error by GPU generation",
            Axis("K", log=True),
            Axis("Error of the sums", "lower", log=True, limits=limits, ticks="exponent"),
            series,
            note="Relative to float64, before the result is rounded to 16 bits. "
            "Each instruction is bit-exact, and how a library splits a sum is modelled. "
            "No GPU ran this.",
            part=" ".join(map(common.spelt, dict.fromkeys(kind))),
        )


REPORT = Report(
    benchmarks={"tensor_cores": Declaration(PROBE_METRICS)},
    view="gemm",
    columns=[
        *(metric_column(PROBE_METRICS, name) for name in PROBE_METRICS),
        Column(
            "arithmetic of",
            "The generations whose instruction gives the same bits on random inputs.",
            lambda result: text_cell(result, "generations"),
            numeric=False,
        ),
    ],
    answer=_findings,
    also_reads=["gemm", "convergence"],
    findings=_findings,
    charts=_generations,
)
