"""Set up one product in one mode, for checking and timing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, RefinedTimed, Timed, Untimed
from hwbench.running.switches import current_switches, switched_to
from hwbench.store.schema import AxisValue
from hwoptim.formats import FORMATS
from hwsuites.floats import DTYPES
from hwsuites.gemm.accuracy import Reduction, Reference, nonfinite_percent, observed_reduction
from hwsuites.gemm.emulation import Summation, emulate
from hwsuites.gemm.fp8 import Fp8Reference, ScaledProduct, quantised, require_fp8_units
from hwsuites.gemm.generations import FP8_FORMATS
from hwsuites.gemm.operands import DISTRIBUTION, OPERATIONS, Product, random_product
from hwsuites.gemm.shapes import Shape, shape_named

Details = dict[str, AxisValue]
InMode = Callable[[str], AbstractContextManager[object]]
_FP8_ALIGNMENT = 16


def product_case(case: Case) -> Timed | Untimed:
    if case["dtype"] in FP8_FORMATS:
        return _fp8_product(case)
    return emulated_product(case) if case["impl"] == "emulated" else real_product(case)


def is_timed(case: Case) -> bool:
    """torch takes fp8 on a CPU too, by converting it, and that time would be no fp8 speed."""
    pretends = case["dtype"] in FP8_FORMATS and not accelerator_of(case.device).has_fp8
    return case["impl"] != "emulated" and not pretends


def require_support(case: Case) -> None:
    """It sets the case's switches."""
    accelerator, shape = accelerator_of(case.device), shape_named(case["shapes"])
    accelerator.set_gemm_mode("strict" if case["impl"] == "emulated" else case["mode"])
    if case["dtype"] not in FP8_FORMATS or case["impl"] == "emulated":
        return
    if not accelerator.is_host:
        require_fp8_units(case.device)
    if accelerator.has_fp8 and (shape.n % _FP8_ALIGNMENT or shape.k % _FP8_ALIGNMENT):
        raise NotImplementedError(f"fp8 needs N and K to be multiples of {_FP8_ALIGNMENT}")


def real_product(case: Case) -> Timed:
    accelerator, shape = accelerator_of(case.device), shape_named(case["shapes"])
    batched_16_bit = bool(shape.batch) and FORMATS[case["dtype"]].is_narrow
    switch = partial(accelerator.set_gemm_mode, batched_16_bit=batched_16_bit)
    switch(case["mode"])
    product, details = _product(case, shape), _describe(shape)
    if library := accelerator.gemm_library(case["mode"], batched_16_bit=batched_16_bit):
        details["library"] = library

    def check() -> dict[str, float]:
        errors = _examine(case, product, partial(_switched, switch), details)
        # A strict product can still round its partial sums: ROCm has no switch against that, and
        # torch goes back to cuBLAS where cuBLASLt has no kernel.
        if accelerator.has_split_k and case["mode"] == "strict" and details.get("rounded_partials"):
            raise NotImplementedError("the library rounds partial sums here, even in strict mode")
        return errors

    return RefinedTimed(
        run=product,
        check=check,
        check_replay=lambda replay: Reference(product).judge(replay(), case["mode"]),
        bytes_moved=(shape.elements + shape.n * product.operation.has_bias) * product.a.itemsize,
        flops=shape.flops,
        details=details,
    )


def emulated_product(case: Case) -> Untimed:
    """Every emulated result is formed in the same way, so a corner of the product tells all."""
    shape = shape_named(case["shapes"])
    product, details = _product(case, shape.corner), _describe(shape)
    gpu = case["gpu"] if "gpu" in case.axes else None
    require_support(case)

    def check() -> dict[str, float]:
        errors = _examine(case, product, partial(emulate, gpu=gpu), details)
        if gpu:
            # The last rounding to 16 bits would hide how the generations differ.
            reference = Reference(replace(product, bias=torch.zeros_like(product.bias)))
            sums = Summation(case["mode"], gpu)(product.a, product.b)
            errors["accumulation_error"] = reference.relative_error(sums)
        return errors

    return Untimed(check=check, details=details, provenance="emulated")


def _fp8_product(case: Case) -> Timed | Untimed:
    require_support(case)
    shape, emulated = shape_named(case["shapes"]), case["impl"] == "emulated"
    size = shape if is_timed(case) else shape.corner
    master, kin = _master(case, size), (size, case["dtype"], case["scaling"])
    strict = case.shared(kin, lambda: quantised(master, case["dtype"], case["scaling"]))
    product = replace(strict, fast=case["mode"] == "fast-accumulation")
    reference = case.shared(("reference", *kin), lambda: Fp8Reference(master, strict))
    details = _describe(shape) | product.details | {"layout": "NT", "precision": case["dtype"]}

    def check() -> dict[str, float]:
        with emulate("strict", gpu=case["gpu"]) if emulated else nullcontext():
            if product.fast:
                details["effect"] = "no effect" if _agree(product, strict) else "changes results"
            return reference.judge(product)

    if not is_timed(case):
        return Untimed(
            check=check, details=details, provenance="emulated" if emulated else "measured"
        )
    # A byte for each value of the operands, and two for each of the result and the bias.
    results = (shape.m + master.operation.has_bias) * shape.n
    return RefinedTimed(
        run=product,
        check=check,
        check_replay=lambda replay: reference.check(replay(), product),
        bytes_moved=(shape.m + shape.n) * shape.k + 2 * results,
        flops=shape.flops,
        details=details,
    )


def _agree(one: ScaledProduct, other: ScaledProduct) -> bool:
    sums = one.sums(), other.sums()
    if sums[0] is None or sums[1] is None:
        return torch.equal(one(), other())
    return torch.equal(sums[0], sums[1])


def arithmetic_of(dtype: str, reduction: Reduction) -> str:
    """The precision whose peak applies: a switch that the device ignored does not count."""
    if dtype == "fp32" and reduction.rounded_inputs:
        return "tf32"
    return "fp16-accumulation" if dtype == reduction.accumulator == "fp16" else dtype


def _describe(shape: Shape) -> Details:
    sizes = {name: size for name, size in shape._asdict().items() if size}
    return sizes | {"distribution": DISTRIBUTION}


def _master(case: Case, shape: Shape) -> Product:
    build = partial(random_product, OPERATIONS[case["op"]], shape, case.device, case.seed)
    return case.shared(shape, build)


def _product(case: Case, shape: Shape) -> Product:
    master = _master(case, shape)
    return case.shared((shape, case["dtype"]), lambda: master.to(DTYPES[case["dtype"]]))


@contextmanager
def _switched(switch: Callable[[str], None], mode: str) -> Iterator[None]:
    with switched_to(current_switches()):
        switch(mode)
        yield


def _examine(case: Case, product: Product, in_mode: InMode, details: Details) -> dict[str, float]:
    """Return the errors, and add what the crafted inputs showed to `details`."""
    mode, kin = case["mode"], (case["impl"], case["dtype"])

    def observe(mode: str) -> tuple[torch.Tensor, Reduction]:
        with in_mode(mode):
            return product(), observed_reduction(product)

    strict_result, strict_reduction = case.shared(("strict", *kin), lambda: observe("strict"))
    result, reduction = (strict_result, strict_reduction) if mode == "strict" else observe(mode)
    errors = case.shared(("reference", *kin), lambda: Reference(product)).judge(result, mode)
    details.update(reduction.details(), precision=arithmetic_of(case["dtype"], reduction))
    if mode != "strict":
        same = reduction == strict_reduction and torch.equal(result, strict_result)
        details["effect"] = "no effect" if same else "changes results"
    with in_mode(mode):
        return errors | {"nonfinite_pct": nonfinite_percent(product)}
