"""Runs from the published GEMM times: our shapes that lie on their grid, and the best rates."""

import hashlib
from collections.abc import Iterator
from datetime import UTC, datetime

from hwbench.store.privacy import anonymous_id
from hwbench.store.schema import (
    Axes,
    Device,
    Header,
    Metric,
    Plan,
    PlannedCase,
    Record,
    Run,
    Settings,
)
from hwsuites.gemm.shapes import EVERY_SHAPE, Shape
from hwsuites.gpus.published import DECLARATION, PEAKS, PRODUCTS
from hwsuites.gpus.published_times import Kernel, PublishedCard, published_cards

# The source takes turns among six sets of operands. The other five evict one from the largest L2,
# of about 128 MB, if they are three times its size, as our own flush is.
_SMALLEST_COLD_BYTES = 3 * 128e6 / 5
_COMPARED = {PRODUCTS: ("dtype",), PEAKS: ("precision",)}


def published_runs() -> list[Run]:
    """The same figures always give the same run ids, so importing them twice adds nothing."""
    return list(map(_run, published_cards()))


def _run(card: PublishedCard) -> Run:
    records = [record for kernel in card.collector.kernels for record in _records(card, kernel)]
    cases = [PlannedCase(r.benchmark, 1, r.axes, _COMPARED[str(r.built_in)]) for r in records]
    digest = hashlib.sha256(repr((card.name, records)).encode()).hexdigest()
    header = Header(
        run_id=f"published-{card.key}-{digest[:6]}",
        # The source does not date its measurements.
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        command=["hwbench", "import", "--published"],
        commit=None,
        packages=dict(text.split(" ", 1) for text in (card.source, card.software)),
        # A class of its own keeps it out of the user's fleet, history and comparisons.
        device=Device(
            device_class=f"{card.name} (published)",
            id=anonymous_id(f"published {card.name}"),
            spec="gpu",
            memory_bytes=0,
            cache_bytes=None,
            threads=0,
            details={"published_card": card.name, **_origin(card)},
        ),
        plan=Plan(
            "published", Settings(), cases, declarations={r.benchmark: DECLARATION for r in records}
        ),
    )
    return Run(header, {record.key: record for record in records})


def _origin(card: PublishedCard) -> Axes:
    return {"source": card.source, "software": card.software, "method": card.collector.method}


def _records(card: PublishedCard, kernel: Kernel) -> Iterator[Record]:
    rows = card.times[card.times.precision == kernel.precision]
    times = {
        Shape(m, n, k): ms
        for m, n, k, ms in zip(*(rows[c] for c in ("m", "n", "k", "ms")), strict=True)
    }

    def record(built_in: str, benchmark: str, axes: Axes, shape: Shape, **details: int) -> Record:
        ms, operand_bytes = times[shape], shape.elements * kernel.itemsize
        return Record(
            benchmark=benchmark,
            method_version=1,
            axes=axes,
            group=PlannedCase(benchmark, 1, axes, _COMPARED[built_in]).group,
            built_in=built_in,
            status="ok",
            metrics={
                "median_ms": Metric(ms, "ms", "lower", "imported"),
                "tflop_per_s": Metric(shape.flops / ms / 1e9, "TFLOP/s", "higher", "imported"),
            },
            details={
                "m": shape.m,
                "n": shape.n,
                "k": shape.k,
                **details,
                "kernel": kernel.work,
                **_origin(card),
                "cache": "rotating",
                "may_be_warm": operand_bytes < _SMALLEST_COLD_BYTES,
                "cuda_graph": "on" if card.collector.in_a_graph else "off",
            },
        )

    for name, shape in EVERY_SHAPE.items():
        if shape in times:
            axes: Axes = {"op": "linear", "shapes": name, "dtype": kernel.precision}
            yield record(PRODUCTS, "gemm", axes, shape)
    if times:
        best = max(times, key=lambda shape: shape.flops / times[shape])
        yield record(PEAKS, "peak_gemm", {"precision": kernel.precision}, best, products=len(times))
