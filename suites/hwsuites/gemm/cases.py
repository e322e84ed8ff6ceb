"""Set up one product in one mode, for checking and timing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from hwbench.hardware.features import is_rocm
from hwbench.planning.protocol import Case, RefinedTimed, Timed, Untimed
from hwbench.running.switches import current_switches, switched_to
from hwbench.store.schema import AxisValue
from hwsuites.floats import DTYPES
from hwsuites.gemm.accuracy import Reference
from hwsuites.gemm.emulation import emulate
from hwsuites.gemm.modes import library_for, set_mode
from hwsuites.gemm.operands import DISTRIBUTION, OPERATIONS, Product, random_product
from hwsuites.gemm.probe import Reduction, nonfinite_percent, probe_reduction
from hwsuites.gemm.shapes import Shape, shape_named

Details = dict[str, AxisValue]
InMode = Callable[[str], AbstractContextManager[object]]


def real_product(case: Case) -> Timed:
    shape = shape_named(case["shapes"])
    batched_16_bit = bool(shape.batch) and DTYPES[case["dtype"]].itemsize == 2
    switch = partial(set_mode, device=case.device, batched_16_bit=batched_16_bit)
    switch(case["mode"])
    product, details = _product(case, shape), _describe(shape)
    if case.device != "cpu" and not is_rocm(case.device):
        details["library"] = library_for(case["mode"], batched_16_bit=batched_16_bit)

    def check() -> dict[str, float]:
        errors = _examine(case, product, partial(_switched, switch), details)
        # ROCm has no switch for it, and where cuBLASLt has no kernel torch goes back to cuBLAS.
        if case.device != "cpu" and case["mode"] == "strict" and details.get("rounded_partials"):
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
    set_mode("strict", case.device)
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
            return product(), probe_reduction(product)

    strict_result, strict_reduction = case.shared(("strict", *kin), lambda: observe("strict"))
    result, reduction = (strict_result, strict_reduction) if mode == "strict" else observe(mode)
    errors = case.shared(("reference", *kin), lambda: Reference(product)).judge(result, mode)
    details.update(reduction.details(), precision=arithmetic_of(case["dtype"], reduction))
    if mode != "strict":
        same = reduction == strict_reduction and torch.equal(result, strict_result)
        details["effect"] = "no effect" if same else "changes results"
    with in_mode(mode):
        return errors | {"nonfinite_pct": nonfinite_percent(product)}
