"""Tensor cores: which generation's arithmetic a card has, and what each emulated one costs."""

from collections.abc import Iterator

from hwbench.grouping import grouped
from hwbench.results import cells, common
from hwbench.results.columns import Column, metric_column
from hwbench.results.report import FrameRow, Report, frame_row
from hwbench.results.result import DeviceResults, Result
from hwbench.results.specs import unjudged
from hwbench.results.statement import Finding, Section, Statement, of_finding
from hwbench.store.schema import Declaration
from hwbench.wording import counted, first_few, listed
from hwsuites.convergence.report import words
from hwsuites.convergence.report.trials import Runs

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


def _arithmetic(device: DeviceResults) -> Iterator[Finding]:
    """What the probe found on a real card."""
    if not (probed := device.passed("tensor_cores")):
        return
    alike = grouped(
        probed, lambda result: (result.values.get("block_terms"), result.values.get("kept_bits"))
    )
    facts = "; ".join(
        f"{', '.join(result.case.variant for result in own)}: "
        + (f"N = {terms:.0f}, F = {bits:.0f}" if terms else "no fused sum")
        for (terms, bits), own in alike.items()
    )
    first, *others = (str(result.values.get("generations")).split(" or ") for result in probed)
    shared = [name for name in first if name != _UNKNOWN and all(name in own for own in others)]
    if shared:
        text = f"Its tensor cores have the arithmetic of {' or '.join(shared)} ({facts})."
        text += f' gpu="{shared[0]}" emulates it.'
    else:
        text = f"Its matrix units have no arithmetic that hwbench knows ({facts})."
    yield Finding(text).based_on(*probed)


def _emulated_products(device: DeviceResults) -> list[Result]:
    products = filter(common.emulates_a_card, device.passed("gemm"))
    return [result for result in products if result.number(_ERROR) >= 0]


def _errors(device: DeviceResults) -> Iterator[Finding]:
    """For each format and mode, at its longest sum. The largest error comes first."""
    kinds = grouped(
        _emulated_products(device), lambda r: (common.precision(r), str(r.values.get("mode")))
    )
    found = []
    for (format, mode), results in kinds.items():
        longest = max(result.number("k") for result in results)
        own = {str(r.values["gpu"]): r for r in results if r.number("k") == longest}
        worst = max(own.values(), key=lambda result: result.number(_ERROR))
        alike = grouped(own.items(), lambda pair: f"{pair[1].number(_ERROR):.1e}")
        errors = "; ".join(
            f"{error} on {listed([gpu for gpu, _ in pairs])}" for error, pairs in alike.items()
        )
        text = f"Emulated {format}{_MODES.get(mode, '')}, K = {longest:,.0f}: "
        text += f"the sums' relative error is {errors}."
        if (quantising := worst.number("quantisation_error")) > 0:
            text += f" Quantising costs {quantising:.1e}."
        found.append((worst.number(_ERROR), Finding(text).based_on(*own.values())))
    return (finding for _, finding in sorted(found, key=lambda pair: -pair[0]))


def _training(device: DeviceResults) -> Iterator[Finding]:
    runs = list(filter(common.emulates_a_card, device.passed("convergence")))
    if not runs:
        return
    models = listed(list(dict.fromkeys(map(words.short_model_name, runs))))
    cards = counted(len({result.values["gpu"] for result in runs}), "emulated generation")
    matching = Runs(Runs(runs).having("matches"))
    text = f"On {cards}, {len(matching.results)} of {len(runs)} runs of {models} match fp32"
    if excesses := matching.numbers("loss_excess_pct"):
        text += f", ending {min(excesses):+.2f}% to {max(excesses):+.2f}% from its loss"
    if strays := [result for result in runs if result.values.get("outcome") != "matches"]:
        names = dict.fromkeys(
            f"{words.recipe_name(r)} is {r.values.get('outcome')}" for r in strays
        )
        text += f". Of the others, {first_few(list(names), 3)}"
    yield Finding(f"{text}.").based_on(*runs)


def _findings(device: DeviceResults) -> Iterator[Finding]:
    yield from _training(device)
    yield from _errors(device)
    yield from _arithmetic(device)


def _answer(device: DeviceResults) -> Iterator[Statement]:
    for finding in _arithmetic(device):
        yield of_finding(Section.HARDWARE, finding, rank=4)
    for finding in _training(device):
        yield of_finding(Section.REDUCTION, finding, rank=2)
    for place, finding in enumerate(_errors(device)):
        yield of_finding(Section.REDUCTION, finding, rank=min(2 + place, 9))


def _generations(device: DeviceResults) -> Iterator[FrameRow]:
    for result in _emulated_products(device):
        row = frame_row(result, ("gpu", "dtype", "mode", "scaling"), ("k", _ERROR, "rel_error"))
        yield row | {"case": result.label, "precision": common.precision(result)}


REPORT = Report(
    benchmarks={"tensor_cores": Declaration(PROBE_METRICS)},
    view="gemm",
    columns=[
        *(metric_column(PROBE_METRICS, name) for name in PROBE_METRICS),
        Column(
            "arithmetic of",
            "The generations whose instruction gives the same bits on random inputs.",
            lambda result: cells.text(result, "generations"),
            numeric=False,
        ),
    ],
    answer=_answer,
    findings=_findings,
    frames={"generations": _generations},
)
