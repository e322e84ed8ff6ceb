"""Findings on what each GEMM switch buys and costs."""

from collections.abc import Iterable, Iterator

from hwbench.analysis.cells import percent, ratio
from hwbench.analysis.findings.finding import Finding
from hwbench.analysis.latest import DeviceResults, Result
from hwbench.grouping import grouped
from hwbench.wording import counted

_NOTABLE_SPEED = 1.05


def describe(device: DeviceResults) -> Iterator[Finding]:
    by_variant = grouped(
        device.passed("gemm"),
        lambda r: (not r.measured, str(r.values["mode"]), str(r.values["dtype"])),
    )
    idle = []
    for (emulated, mode, dtype), results in sorted(by_variant.items()):
        name = f"Emulated {dtype} {mode}" if emulated else f"{dtype} {mode}"
        changed = [r for r in results if r.values.get("effect") == "changes results"]
        if mode == "strict":
            yield from () if emulated else _strict(dtype, results)
            continue
        if changed:
            # fp32 needs no emulation to be strict, so the real product stands in.
            bases = (by_variant.get((kind, "strict", dtype), []) for kind in (False, emulated))
            yield _switch(name, len(results), changed, {r.group: r for own in bases for r in own})
        elif not emulated:
            idle.append(name)
        if moved := [r for r in results if r not in changed and _moves_speed(r)]:
            speeds = _span(result.number("mode_speedup") for result in moved)
            yield Finding(
                f"{name} changes no bit of {counted(len(moved), 'product')}, "
                f"but gives {speeds} the speed of strict mode."
            ).based_on(*moved)
    if idle:
        yield Finding(f"These switches had no effect on any product's bits: {', '.join(idle)}.")


def _moves_speed(result: Result) -> bool:
    low, high = result.number("mode_speedup_low"), result.number("mode_speedup_high")
    return low > _NOTABLE_SPEED or high < 1 / _NOTABLE_SPEED


def _strict(dtype: str, results: list[Result]) -> Iterator[Finding]:
    if speeds := _span(r.number("speedup") for r in results if not r.is_base):
        yield Finding(f"{dtype} products run at {speeds} the speed of fp32.").based_on(*results)
    narrow = [
        result
        for result in results
        if result.values.get("rounded_partials")
        or result.number("nonfinite_pct") > 0
        or result.values.get("accumulator") in ("fp16", "bf16")
    ]
    if narrow:
        yield Finding(
            f"Even in strict mode, {dtype} sums were rounded to 16 bits, or overflowed, in "
            f"{len(narrow)} of {len(results)} products, such as {narrow[0].label}.",
            warning=True,
        )


def _switch(name: str, count: int, changed: list[Result], strict: dict[object, Result]) -> Finding:
    pairs = [(result, strict[result.group]) for result in changed if result.group in strict]
    errors = (
        a.number("rel_error") / b.number("rel_error") for a, b in pairs if b.number("rel_error") > 0
    )
    against = [
        f"{span} the {what}"
        for what, span in (
            ("speed", _span(result.number("mode_speedup") for result in changed)),
            ("error", _span(errors)),
        )
        if span
    ]
    text = f"{name} changes {len(changed)} of {counted(count, 'product')}"
    if against:
        text += f", to {' and '.join(against)} of strict mode"
    if (overflow := max(result.number("nonfinite_pct") for result in changed)) > 0:
        text += f". On large inputs, up to {percent(overflow)} of the results are not finite"
    return Finding(f"{text}.").based_on(*changed)


def _span(ratios: Iterable[float]) -> str:
    known = [value for value in ratios if value > 0]
    if not known:
        return ""
    return "–".join(dict.fromkeys((ratio(min(known)), ratio(max(known))))) + "x"
