"""Several published cards as one ranking, in place of an answer each."""

from collections.abc import Sequence

from hwbench.grouping import grouped
from hwbench.results.numbers import significant
from hwbench.results.result import DeviceResults
from hwbench.store.schema import origin_in
from hwsuites.gpus.published import SHARED_PRECISION, origin_of
from hwsuites.gpus.published_peaks import ON_QUANTISING, best_rates

TITLE = "Published GPUs (imported): the best TFLOP/s of any shape"


def ranking(cards: Sequence[DeviceResults]) -> list[str]:
    """The lines of a table, the fastest first."""
    rates = {_name(card): best_rates(card) for card in cards}
    ranked = sorted(rates, key=lambda name: -rates[name].get(SHARED_PRECISION, 0))
    precisions = list(dict.fromkeys(precision for name in ranked for precision in rates[name]))
    rows = [["card", *precisions]]
    for name, own in ((name, rates[name]) for name in ranked):
        rows.append([name, *(significant(own[p]) if p in own else "-" for p in precisions)])
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows]


def origins(cards: Sequence[DeviceResults]) -> list[str]:
    """After the commonest, each gives only what differs."""
    usual, *rarer = sorted(grouped(cards, origin_of).values(), key=lambda own: -len(own))
    lines = [ON_QUANTISING, origin_of(usual[0])]
    for own in rarer:
        facts = [f for f in origin_in(own[0].details) if f not in origin_in(usual[0].details)]
        lines.append(f"{', '.join(map(_name, own))}: {'; '.join(facts)}.")
    return lines


def _name(card: DeviceResults) -> str:
    return card.name.removesuffix(" (published)")
