"""Turn `--model` and the flags of a fine-tuning job into cases. No torch is imported here."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hwbench.errors import InputError, blaming, choose, quote
from hwbench.planning.suite_file import Grid, Suite
from hwsuites.convergence.axes import GIVEN_MODEL, LR_SHARES, rate
from hwsuites.convergence.own import require_within_the_limit
from hwsuites.convergence.pretrained.data_files import ROLES
from hwsuites.convergence.pretrained.inspecting import inspect_job
from hwsuites.convergence.pretrained.job import Job, announce
from hwsuites.convergence.pretrained.locating import HUB_PREFIX, is_pretrained
from hwsuites.convergence.workload import LEAST_STEPS, MOST_STEPS
from hwsuites.importing import Elsewhere, is_import_name

EXAMPLE = "hwbench run finetune --model hf://distilbert/distilgpt2"
_RANGES = {"batch": (1, 4096), "length": (8, 1 << 17), "steps": (LEAST_STEPS, MOST_STEPS)}


@dataclass(frozen=True)
class JobFlags:
    batch: int | None = None
    length: int | None = None
    steps: int | None = None
    lr: float | None = None
    column: Sequence[str] = ()

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, str]]) -> "JobFlags":
        """From a stored command's flags and their values."""
        given = {flag.removeprefix("--"): value for flag, value in pairs}
        batch, length, steps = (int(given[name]) if name in given else None for name in _RANGES)
        lr = float(given["lr"]) if "lr" in given else None
        return cls(batch, length, steps, lr, [value for flag, value in pairs if flag == "--column"])

    def pairs(self) -> list[tuple[str, str]]:
        """Each flag that was given, with its value."""
        numbers = ((f"--{name}", getattr(self, name)) for name in (*_RANGES, "lr"))
        given = [(flag, str(value)) for flag, value in numbers if value is not None]
        return [*given, *(("--column", value) for value in self.column)]


def wants_a_model(suite: Suite) -> bool:
    return any(map(_is_for_the_model, suite.grids))


def refuse_other_uses(suite: Suite, models: Sequence[str], flags: JobFlags) -> None:
    """For a suite that is given no pretrained model to fine-tune."""
    if given := flags.pairs():
        raise InputError(f"{given[0][0]} sets a fine-tuning job, as in: {EXAMPLE} --batch 4")
    benchmarks = {grid.benchmark.built_in for grid in suite.grids}
    if models and "convergence" in benchmarks and "optimizer" not in benchmarks:
        raise InputError(f"--model {models[0]}: {_what_was_meant(suite, models[0])}")


def _what_was_meant(suite: Suite, model: str) -> str:
    word = shlex.quote(model)
    if is_pretrained(model):
        return f"{suite.name} trains its own models. You want: hwbench run finetune --model {word}"
    timing = f"To time the optimizer on its shapes: hwbench run optimizers --model {word}"
    if is_import_name(model):
        name = "finetune" if wants_a_model(suite) else "convergence"
        return (
            f"to train your own model, have a function return a Workload, and run: hwbench run "
            f"{name} --workload {word}. {timing}"
        )
    if Path(model).expanduser().is_file():
        folder = shlex.quote(str(Path(model).parent))
        return f"to train it, name its folder: hwbench run finetune --model {folder}. {timing}"
    name = shlex.quote(HUB_PREFIX + model.removeprefix("https://huggingface.co/"))
    return f"there is no such folder. For a model on the hub: hwbench run finetune --model {name}"


def with_jobs(
    suite: Suite,
    models: Sequence[str],
    files: Sequence[str],
    flags: JobFlags,
    device: str | None,
    elsewhere: Elsewhere,
    tell: Callable[[str], None],
    *,
    is_remote: bool,
) -> Suite:
    """Each model on each file takes the place of `--model` in the suite's tables."""
    _check(flags)
    for model in models:
        if not is_pretrained(model):
            raise InputError(f"--model {model}: {_what_was_meant(suite, model)}")
    paths: list[str | None] = [_data_file(file) for file in files]
    columns = dict(map(_column, flags.column))
    if columns and not paths:
        raise InputError("--column names a column of the data. Give the file with --workload")
    numbers = flags.batch or 0, flags.length or 0, flags.steps or 0, flags.lr or 0
    grids, workload_sizes = [], dict(suite.workloads)
    for given in (Job(m, path, columns, *numbers) for m in models for path in paths or [None]):
        name, job, dimensions, summary = elsewhere(
            partial(inspect_job, given, device, is_remote=is_remote)
        )
        announce(name, job)
        tell(f"Fine-tuning {summary}")
        workload_sizes[name] = dimensions._asdict()
        for grid in filter(_is_for_the_model, suite.grids):
            for optimizer in grid.values["optimizer"]:
                grids.append(_for_job(grid, name, job.lr, job.steps, str(optimizer)))
    others = [grid for grid in suite.grids if not _is_for_the_model(grid)]
    return replace(suite, grids=[*grids, *others], workloads=workload_sizes)


def _is_for_the_model(grid: Grid) -> bool:
    return bool(grid.benchmark.built_in) and GIVEN_MODEL in grid.values.get("workload", ())


def _for_job(grid: Grid, name: str, lr: float, steps: int, optimizer: str) -> Grid:
    # AdamW's is the very number that was given, which `rate` would round.
    usual = {share: rate(lr, share, optimizer) for share in LR_SHARES}
    usual |= {"usual": lr} if optimizer in ("adamw", "adam") else {}
    rates = [usual.get(str(own), own) for own in grid.values["lr"]]
    return grid.changed(
        workload=[name], size=["small"], steps=[steps], optimizer=[optimizer], lr=rates
    )


def _check(flags: JobFlags) -> None:
    for name, (low, high) in _RANGES.items():
        if (value := getattr(flags, name)) is not None and not low <= value <= high:
            raise InputError(f"--{name} must be a whole number from {low} to {high:,}, not {value}")
    if flags.lr is not None and not (0 < flags.lr < math.inf):
        raise InputError(f"--lr must be a number above 0, such as 5e-5, not {flags.lr:g}")


def _column(given: str) -> tuple[str, str]:
    role, _, name = given.partition("=")
    if not name.strip():
        raise InputError(f"--column {quote(given)}: write it as in --column text=review")
    with blaming("--column", given):
        return choose(role, ROLES, "role"), name


def _data_file(given: str) -> str:
    path = Path(given).expanduser()
    with blaming("--workload", given):
        if not path.is_file() and is_import_name(given):
            raise InputError("a Workload brings its own model. Leave out --model")
        if not path.is_file():
            cause = "that is a folder" if path.is_dir() else "no such file"
            raise InputError(f"{cause}. Name a text, JSON Lines or CSV file")
        require_within_the_limit(path)
    return str(path.absolute())
