"""The records of cases that passed their check."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hwbench.planning.protocol import REGISTRY, Untimed
from hwbench.results.specs import ENGINE_METRICS
from hwbench.running import metrics
from hwbench.running.checking import Checked
from hwbench.running.tasks import bare_record
from hwbench.store.privacy import scrub
from hwbench.store.schema import Axes, Device, Metric, PlannedCase, Record
from hwbench.timing.sampling import Reading


def limited_rate(probe: Checked) -> tuple[str, float]:
    """The name of the rate that a probe sets a ceiling to, and the work in one call of it."""
    if isinstance(probe.work, Untimed) or not (work := metrics.work_of(probe.work)):
        raise ValueError(f"{probe.case.benchmark} times neither bytes_moved nor flops")
    return next(iter(work.items()))


def probe_rates(probe: Checked, readings: list[Reading]) -> tuple[str, list[float]]:
    rate, amount = limited_rate(probe)
    return rate, [float(f"{amount / reading.seconds:.6g}") for reading in readings]


def checked_record(checked: Checked) -> Record:
    details = {
        name: value if type(value) in (int, bool, float) else scrub(str(value))
        for name, value in checked.details.items()
    }
    return replace(
        bare_record(checked.case, "ok"),
        metrics=checked.metrics,
        details=details | {"threads": checked.switches["threads"]},
        curves=dict(getattr(checked.work, "curves", {})),
    )


def samples_with_ceilings(
    checked: Checked, readings: list[Reading], ceilings: Mapping[str, list[float]]
) -> metrics.Samples:
    samples = metrics.samples_of(readings)
    for rate in metrics.work_of(checked.timed).keys() & ceilings.keys():
        samples[f"ceiling_{rate}"] = ceilings[rate]
    return samples


def timed_record(checked: Checked, samples: metrics.Samples, device: Device) -> Record:
    found = metrics.time_metrics(samples, checked.timed)
    found |= metrics.ceiling_metrics(samples, checked.timed)
    found |= _vendor_share(checked, found, device)
    found |= checked.metrics
    found |= REGISTRY[checked.case.benchmark].derived(found)
    return replace(checked_record(checked), metrics=found, samples=samples)


def _vendor_share(
    checked: Checked, found: Mapping[str, Metric], device: Device
) -> dict[str, Metric]:
    """Of the published bandwidth or arithmetic, whichever the case comes closer to."""
    peaks = {}
    if "gb_per_s" in found and checked.case.axes["cache"] == "cold":
        peaks["gb_per_s"] = device.details.get("vendor_gb_per_s")
    if "tflop_per_s" in found and "precision" in checked.details:
        name = f"vendor_{checked.details['precision']}_tflop_per_s"
        peaks["tflop_per_s"] = device.details.get(name)
    shares = [(found[rate].value or 0) / float(peak) for rate, peak in peaks.items() if peak]
    if not shares or len(shares) < len(peaks):
        return {}
    return metrics.measured("vendor_peak_pct", 100 * max(shares))


class RatioRounds(NamedTuple):
    """Samples of each case on fewer threads, which give the ratios where cores were taken."""

    threads: int
    samples: list[metrics.Samples]


def with_ratios(
    group: Sequence[Checked], records: Sequence[Record], rounds: RatioRounds | None = None
) -> list[Record]:
    """Set each timed case of a group against its baselines, where those were timed too."""
    cases = [checked.case for checked in group]
    benchmark = REGISTRY[cases[0].benchmark]
    ratios: dict[str, Axes] = dict(benchmark.ratios)
    base = {axis: value for axis, value in ratios.get("speedup", {}).items() if axis != "impl"}
    impls = {case.axes.get("impl") for case in cases if base.items() <= case.axes.items()}
    if peer := next((peer for peer in benchmark.peers if peer in impls), None):
        ratios["speedup"] = base | {"impl": peer}
    # Implementations do the same work. Cases that differ in more are compared by their rates.
    alike = benchmark.compared == ("impl",)
    samples = rounds.samples if rounds else [record.samples for record in records]
    times = {
        record.key: metrics.times_per(own, 1 if alike else checked.timed.flops or 1)
        for checked, record, own in zip(group, records, samples, strict=True)
    }
    declaration = benchmark.declaration
    # The engine's specs win: a user's own metric "speedup" must not turn the ratio upside down.
    specs = declaration.metrics | ENGINE_METRICS
    details = {record.key: record.details for record in records}

    def compare(case: PlannedCase, record: Record) -> Record:
        for name, changes in ratios.items():
            other = replace(case, axes=benchmark.stated(case.axes | changes))
            # The baseline gets a speed-up of 1 over itself, because tables mark it as `base`.
            # It gets no other ratio to itself.
            if other.key in times and (name == "speedup" or other != case):
                found = metrics.ratio_metrics(name, specs[name], times[case.key], times[other.key])
                named: Axes = {"baseline": other.variant} if name == "speedup" else {}
                named |= {"ratio_threads": rounds.threads} if rounds else {}
                if name == "speedup" and other != case:
                    flags = filter(details[other.key].get, declaration.baseline_flags)
                    named |= {f"baseline_{flag}": True for flag in flags}
                record = replace(
                    record, metrics=record.metrics | found, details=record.details | named
                )
        return record

    return list(map(compare, cases, records))


def noise_record(record: Record, twin: list[Reading]) -> Record:
    samples = metrics.samples_of(twin)
    ratio = metrics.ratio_metrics("speedup", ENGINE_METRICS["speedup"], samples, record.samples)
    return replace(record, kind="noise", metrics=ratio, details={}, samples=samples)
