"""Print the PTX instructions of the row-wise kernels. Runs outside the interpreter, with no GPU."""

import itertools
import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hwoptim.cuda import rowwise
from hwoptim.rowwise.update import RowUpdate
from hwsuites.embedding import probe_cuda
from hwsuites.floats import DTYPES


def instructions(function, signature, constants, architecture):
    # torch's allocations are aligned, which Triton finds out at a real launch.
    pointers = [index for index, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
    compiled = triton.compile(
        ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned),
        target=GPUTarget("cuda", architecture, 32),
        options={"num_warps": rowwise.WARPS},
    )
    assert compiled.asm["cubin"]
    return re.findall(r"\b(?:ld\.global|st\.global|div|sqrt|cvt)\.[\w.]+", compiled.asm["ptx"])


found = {}
for architecture in (80, 90):
    tables = ("fp32", 72, 0.0), ("fp16", 24, 0.1), ("bf16", 128, 0.1)
    for (dtype, width, decay), summed in itertools.product(tables, (False, True)):
        table, state = torch.empty(2, width, dtype=DTYPES[dtype]), torch.empty(2)
        counter = state if decay and not summed else None
        update = RowUpdate(
            table, state, None, table, 0.1, 0.1, decay, 0, summed, counter, noise_key=0
        )
        kinds = f"*{dtype} *fp32 *{dtype} *fp64 *i32 *i64 i32 fp32 fp32 fp32 fp32 i32 i32".split()
        signature = dict(zip(rowwise.update_rows.arg_names, kinds, strict=False))
        found[f"sm_{architecture} {dtype} {summed}"] = instructions(
            rowwise.update_rows, signature, rowwise.constants(update), architecture
        )
    kinds = ["*i32", "*i32", "*i32", "*i64", "*i32", "*i64", "i32"]
    signature = dict(zip(probe_cuda.touch_rows.arg_names, kinds, strict=False))
    found[f"sm_{architecture} probe"] = instructions(
        probe_cuda.touch_rows, signature, {"WORDS": 72, "COLUMNS": 128, "ENTRIES": 8}, architecture
    )
print(json.dumps(found))
