"""The GEMM times that NVIDIA publishes for real cards, in its package `aiconfigurator-core`.

Its files are read, and its code is never imported. docs/gpus.md says what each kernel does.
"""

import math
import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from hwbench.errors import InputError

PACKAGE, CHECKED_VERSION = "aiconfigurator-core", "0.12.0"
HOW_TO_INSTALL = f"pip install {PACKAGE}=={CHECKED_VERSION}, which needs Python 3.11 to 3.13"
_REINSTALL = f"hwbench reads the files of this release: {HOW_TO_INSTALL}"
_COLUMNS = (
    "framework",
    "version",
    "device",
    "kernel_source",
    "gemm_dtype",
    "m",
    "n",
    "k",
    "latency",
)
_SIZES = ["m", "n", "k"]


class Kernel(NamedTuple):
    precision: str
    # The source's `gemm_dtype`, and the `kernel_source`s under it that do the same work.
    dtype: str
    sources: tuple[str, ...]
    work: str
    # The bytes of a weight.
    itemsize: float = 2


class Collector(NamedTuple):
    """One of the source's programs. Each times in its own way, so a card is read from only one."""

    folder: str
    kernels: tuple[Kernel, ...]
    method: str
    in_a_graph: bool


# The names with "+quant" keep these apart from a bare product of operands that are already narrow.
_SGLANG = Collector(
    "sglang",
    (
        Kernel("bf16", "bfloat16", ("sglang_torch_linear", "sglang"), "F.linear without a bias"),
        Kernel(
            "fp8+quant",
            "fp8",
            ("sglang_sgl_kernel_fp8_scaled_mm",),
            "quantising the bf16 activations by row, then SGLang's fp8_scaled_mm",
            itemsize=1,
        ),
        Kernel(
            "fp8-block+quant",
            "fp8_block",
            ("sglang_deepgemm_gemm_nt_f8f8bf16",),
            "quantising the bf16 activations in blocks of 128, then DeepGEMM",
            itemsize=1,
        ),
        Kernel(
            "nvfp4+quant",
            "nvfp4",
            ("sglang_flashinfer_cutedsl_nvfp4", "sglang_flashinfer_cutlass_nvfp4"),
            "quantising the bf16 activations, then FlashInfer's mm_fp4",
            itemsize=0.5,
        ),
    ),
    "mean over 6 replays of a CUDA graph that rotates up to 6 sets of operands, with no L2 flush",
    in_a_graph=True,
)
# The B60 has no fp8 arithmetic, so its "fp8" rows are another kind of work, and are left out.
_VLLM_ON_INTEL = Collector(
    "vllm",
    (Kernel("bf16", "bfloat16", ("vllm_default",), "vLLM's linear layer without a bias"),),
    "mean of 36 eager calls that rotate 6 sets of weights, with no L2 flush",
    in_a_graph=False,
)
# By the card's folder, where it is not SGLang's.
_COLLECTORS = {"b60": _VLLM_ON_INTEL}


@dataclass(frozen=True)
class PublishedCard:
    # As torch names it: "NVIDIA H100 80GB HBM3".
    name: str
    # The package's folder for it: "h100_sxm".
    key: str
    # "aiconfigurator-core 0.12.0" and "SGLang 0.5.14".
    source: str
    software: str
    collector: Collector
    # m, n, k, precision and ms, with one row for an m x k matrix times a transposed n x k one.
    times: pd.DataFrame


def is_installed() -> bool:
    return _package_folder() is not None


def published_cards() -> list[PublishedCard]:
    """Raises an InputError that says how to get the package, or what is wrong with a file."""
    package = _package_folder()
    if package is None:
        raise InputError(f"the published measurements are not installed: {HOW_TO_INSTALL}")
    found = metadata.distributions(name=PACKAGE, path=[str(package.parent)])
    source = f"{PACKAGE} {next((each.version for each in found), 'of unknown version')}"
    cards = []
    for folder in sorted(package.glob("systems/data/*")):
        collector = _COLLECTORS.get(folder.name, _SGLANG)
        if files := list(folder.glob(f"gemm/{collector.folder}/*/gemm_perf.parquet")):
            cards.append(_card(max(files, key=_release), folder.name, source, collector))
    if not cards:
        raise InputError(f"{package}: holds no GEMM times. {_REINSTALL}")
    return cards


def _package_folder() -> Path | None:
    spec = find_spec(PACKAGE.replace("-", "_"))
    folders = spec and spec.submodule_search_locations
    return Path(next(iter(folders))) if folders else None


def _release(file: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", file.parent.name)]


def _card(file: Path, key: str, source: str, collector: Collector) -> PublishedCard:
    rows = _rows_in(file)
    chosen = pd.concat(
        rows[(rows.gemm_dtype == kernel.dtype) & rows.kernel_source.isin(kernel.sources)].assign(
            precision=kernel.precision
        )
        for kernel in collector.kernels
    )
    if chosen.empty:
        kernels = ", ".join(map(str, rows.kernel_source.unique())) or "none"
        raise InputError(f"{file}: has no kernel that hwbench knows ({kernels}). {_REINSTALL}")
    if len(chosen[["device", "framework", "version"]].drop_duplicates()) > 1:
        raise InputError(f"{file}: mixes several cards or releases. {_REINSTALL}")
    numbers = chosen[[*_SIZES, "latency"]].apply(pd.to_numeric, errors="coerce").astype(float)
    if not ((numbers > 0) & (numbers < math.inf)).all(axis=None):
        raise InputError(f"{file}: has a size or a time that is no positive number. {_REINSTALL}")
    if chosen.duplicated([*_SIZES, "precision"]).any():
        raise InputError(f"{file}: has two times for one product. {_REINSTALL}")
    times = numbers[_SIZES].astype("int64").assign(precision=chosen.precision, ms=numbers.latency)
    first = chosen.iloc[0]
    software = f"{str(first.framework).replace('VLLM', 'vLLM')} {first.version}"
    return PublishedCard(
        str(first.device), key, source, software, collector, times.reset_index(drop=True)
    )


def _rows_in(file: Path) -> pd.DataFrame:
    try:
        rows = pd.read_parquet(file)
    except ImportError:
        raise InputError("reading the published times needs: pip install pyarrow") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read ({error}). {_REINSTALL}") from None
    if missing := [name for name in _COLUMNS if name not in rows.columns]:
        raise InputError(
            f"{file}: lacks the columns {', '.join(missing)}. "
            f"It has: {', '.join(map(str, rows.columns))}. {_REINSTALL}"
        )
    return rows.reset_index(drop=True)
