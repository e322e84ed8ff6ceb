"""How often training runs that differ only in their seed stopped being finite."""

from collections.abc import Iterable

from hwbench.grouping import grouped
from hwbench.store.schema import CaseKey, Record


def binomial_interval_pct(events: int, trials: int) -> tuple[float, float]:
    """Clopper and Pearson's exact 95% interval."""
    from scipy.special import betaincinv

    low = betaincinv(events, trials - events + 1, 0.025) if events else 0.0
    high = betaincinv(events + 1, trials - events, 0.975) if events < trials else 1.0
    return 100 * float(low), 100 * float(high)


def incidences(records: Iterable[Record]) -> dict[CaseKey, dict[str, float]]:
    """Columns for each training run. A record cannot hold them: its other seeds may come later."""
    runs = (r for r in records if r.built_in == "convergence" and "nonfinite" in r.metrics)
    alike = grouped(runs, lambda run: frozenset(x for x in run.axes.items() if x[0] != "seed"))
    columns: dict[CaseKey, dict[str, float]] = {}
    for seeds in alike.values():
        events = sum(bool(record.metrics["nonfinite"].value) for record in seeds)
        low, high = binomial_interval_pct(events, len(seeds))
        values = {"nan_pct": 100 * events / len(seeds), "nan_low_pct": low, "nan_high_pct": high}
        columns |= {record.key: values for record in seeds}
    return columns
