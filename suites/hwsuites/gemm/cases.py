"""Set up one product in one mode, for checking and timing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, RefinedTimed, Timed, Untimed
from hwbench.running.switches import current_switches, switched_to
from hwbench.store.schema import AxisValue
from hwoptim.formats import FORMATS
from hwsuites.floats import DTYPES
from hwsuites.gemm.accuracy import Reference
from hwsuites.gemm.crafted_sums import Reduction, nonfinite_percent, observed_reduction
from hwsuites.gemm.emulation import emulate
from hwsuites.gemm.operands import DISTRIBUTION, OPERATIONS, Product, random_product
from hwsuites.gemm.shapes import Shape, shape_named

Details = dict[str, AxisValue]
InMode = Callable[[str], AbstractContextManager[object]]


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
    accelerator_of(case.device).set_gemm_mode("strict")
    return Untimed(
        check=partial(_examine, case, product, emulate, details),
        details=details,
        provenance="emulated",
    )


def arithmetic_of(dtype: str, reduction: Reduction) -> str:
    """The precision whose peak applies: a switch that the device ignored does not count."""
    if dtype == "fp32" and reduction.rounded_inputs:
        return "tf32"
    return "fp16-accumulation" if dtype == reduction.accumulator == "fp16" else dtype


def _describe(shape: Shape) -> Details:
    sizes = {name: size for name, size in shape._asdict().items() if size}
    return sizes | {"distribution": DISTRIBUTION}


def _product(case: Case, shape: Shape) -> Product:
    build = partial(random_product, OPERATIONS[case["op"]], shape, case.device, case.seed)
    master = case.shared(shape, build)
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
