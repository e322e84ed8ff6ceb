"""Launch a CPU rule over a table of tensors."""

import platform
from array import array
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numba.core.registry import cpu_target

from hwoptim.cpu import walker
from hwoptim.cpu.compiling import compile_callback
from hwoptim.cpu.lanes import WIDTH
from hwoptim.cpu.memory import address_of
from hwoptim.cpu.threads import run_on_threads, threading_layer
from hwoptim.rule import FOUND_INF, AddressTable, Scalar, Variant


@cache
def compiled_rule(variant: Variant) -> Any:
    rule = import_module(f"hwoptim.cpu.{variant.rule}").specialise(variant)
    name = "_".join([*variant.dtypes, "unscale" if variant.unscale else "plain"])
    return compile_callback(rule, walker.RULE_SIGNATURE, name)


def can_run(_device: torch.device, variant: Variant) -> bool:
    # Without conversion instructions LLVM calls helpers for fp16 that Numba does not link.
    if "float16" not in variant.dtypes or platform.machine().lower() in ("aarch64", "arm64"):
        return True
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return "+f16c" in features.split(",")


class FusedKernel:
    def __init__(self, _device: torch.device, variant: Variant, sizes: Sequence[int]) -> None:
        self.description = f"numba ({threading_layer()})"
        self._walk, self._advance_steps = walker.compiled_walker()
        self._sizes = np.array(sizes, np.int64)
        self._ends = np.cumsum(-(-self._sizes // WIDTH) * WIDTH)
        self._parallel = bool(self._ends[-1] > walker.CHUNK)
        self._itemsizes = np.array(variant.itemsizes, np.int64)

        self._job = job = array("q", [0] * (walker.ITEMSIZES + 1))
        job[walker.TENSORS] = len(sizes)
        job[walker.STREAMS] = len(variant.dtypes)
        job[walker.WRITES_GRAD] = variant.unscale
        job[walker.RULE] = compiled_rule(variant).address
        job[walker.SIZES] = address_of(self._sizes)
        job[walker.ENDS] = address_of(self._ends)
        job[walker.ITEMSIZES] = address_of(self._itemsizes)

    def launch(self, addresses: AddressTable, settings: Sequence[Scalar]) -> None:
        values = array("d", settings)  # type: ignore[type-var]
        if values[FOUND_INF]:
            return
        table = np.ascontiguousarray(addresses)
        job = self._job
        job[walker.CURSOR] = 0
        job[walker.SETTINGS] = address_of(values)
        job[walker.TABLE] = address_of(table)
        run_on_threads(self._walk.address, address_of(job), parallel=self._parallel)
        run_on_threads(self._advance_steps.address, address_of(job), parallel=False)
