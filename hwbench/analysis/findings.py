"""What results mean, in words: for one device, and for several of one class."""

from collections.abc import Iterator, Sequence

from hwbench.analysis.outliers import FEWEST_DEVICES, Outlier, device_classes
from hwbench.results.finding import Finding
from hwbench.results.numbers import times
from hwbench.results.report import all_reports
from hwbench.results.result import DeviceResults
from hwbench.wording import counted

_NAMED_PER_DEVICE = 4


def findings(device: DeviceResults, view: str | None = None) -> list[Finding]:
    """Those of every report, or of the reports in one view of the page."""
    return [
        finding
        for report in all_reports()
        if report.findings and view in (None, report.view)
        for finding in report.findings(device)
    ]


def fleet_findings(devices: Sequence[DeviceResults]) -> Iterator[Finding]:
    for alike in device_classes(devices):
        odd = [d for d in alike.devices if any(o.device is d for o in alike.outliers)]
        count, compared = len(alike.devices), len(alike.compared)
        if not compared:
            verdict = f"not compared, as that takes {FEWEST_DEVICES} with a like, undisturbed case"
        else:
            verdict = counted(len(odd), "outlier") if odd else "no outlier"
            if compared < count:
                verdict += f" among the {compared} that could be compared"
        yield Finding(f"{count} × {alike.name}: {verdict}.")
        for device in odd:
            yield _describe(device, [o for o in alike.outliers if o.device is device])


def _describe(device: DeviceResults, outliers: list[Outlier]) -> Finding:
    worst_first = sorted(outliers, key=lambda outlier: -(outlier.time_ratio or float("inf")))
    parts = list(map(_difference, worst_first[:_NAMED_PER_DEVICE]))
    if len(outliers) > len(parts):
        parts.append(f"and {len(outliers) - len(parts)} more")
    held_back = {str(r.values.get("throttle_reasons", "none")) for o in outliers for r in o.results}
    seen = ", ".join(sorted(held_back - {"none"}))
    own = device.hardware
    text = f"#{own.id[:6]} ({own.spec}) is an outlier: {'; '.join(parts)}."
    return Finding(f"{text} It was held back by: {seen}." if seen else text, warning=True)


def _difference(outlier: Outlier) -> str:
    if outlier.time_ratio is None:
        return f"{outlier.subject} is wrong, where most others are right"
    cases = len(outlier.results)
    basis = f" (median of {cases} cases)" if cases > 1 else ""
    return f"{outlier.subject} takes {times(outlier.time_ratio)} the usual time{basis}"
