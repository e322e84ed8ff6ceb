"""The records of cases that were timed."""

from dataclasses import dataclass, replace

from hwbench.planning.protocol import REGISTRY, Timed
from hwbench.running import metrics
from hwbench.running.switches import Switches
from hwbench.running.tasks import bare_record
from hwbench.store.privacy import scrub
from hwbench.store.schema import Metric, PlannedCase, Record
from hwbench.timing.sampling import Reading


@dataclass(frozen=True)
class Checked:
    """A case that gave the right answer, and is ready to be timed."""

    culprit: int
    case: PlannedCase
    timed: Timed
    switches: Switches
    metrics: dict[str, Metric]


def probe_rates(probe: Checked, readings: list[Reading]) -> list[float]:
    return [round(probe.timed.bytes_moved / reading.seconds / 1e9, 4) for reading in readings]


def timed_record(checked: Checked, readings: list[Reading], ceiling: list[float] | None) -> Record:
    samples = metrics.samples_of(readings)
    found = metrics.time_metrics(samples, checked.timed)
    if ceiling and "gb_per_s" in found:
        samples["ceiling_gb_per_s"] = ceiling
        found |= metrics.ceiling_metrics(samples, checked.timed.bytes_moved)
    details = {
        name: value if type(value) in (int, bool, float) else scrub(str(value))
        for name, value in checked.timed.details.items()
    }
    return replace(
        bare_record(checked.case, "ok"),
        metrics=found | checked.metrics,
        details=details | {"threads": checked.switches["threads"]},
        samples=samples,
    )


def with_speedups(records: list[Record]) -> list[Record]:
    by_impl = {record.axes.get("impl"): record for record in records}
    peer = next((peer for peer in REGISTRY[records[0].benchmark].peers if peer in by_impl), None)
    if peer is None:
        return records
    return [
        replace(
            record,
            metrics=record.metrics | metrics.speedup_metrics(record.samples, by_impl[peer].samples),
            details=record.details | {"baseline": peer},
        )
        for record in records
    ]


def noise_record(record: Record, twin: list[Reading]) -> Record:
    samples = metrics.samples_of(twin)
    ratio = metrics.speedup_metrics(samples, record.samples)
    return replace(record, kind="noise", metrics=ratio, details={}, samples=samples)
