"""A model and its job as the command line gives them, to `run` and to `estimate` alike.

A case knows its job by a name with a fingerprint. No torch is imported here.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hwbench.errors import InputError, UnavailableError, blaming, choose, quote
from hwbench.store.privacy import FINGERPRINT_MARK, fingerprinted, selectable_name
from hwsuites.convergence.pretrained.columns import ROLES
from hwsuites.convergence.pretrained.data_files import LEAST_TEXT_BYTES, read_text
from hwsuites.convergence.pretrained.locating import Kind, Pretrained
from hwsuites.convergence.workload import LEAST_STEPS, MOST_STEPS

# Of a weight in nf4, with its share of an fp32 scale for 64.
NF4_BITS = 4.5
FINE_TUNING_PREFIX = "hf:"
_RANGES = {
    "batch": (1, 1 << 16),
    "length": (1, 1 << 20),
    "steps": (LEAST_STEPS, MOST_STEPS),
    "lora": (1, 4096),
    "accumulation": (1, 1 << 16),
    # One node's.
    "gpus": (1, 16),
}
# What `run` has a flag for, with its type.
_FLAGS: dict[str, type] = {"batch": int, "length": int, "steps": int, "lr": float, "lora": int}
_FLAGS |= {"lora_targets": str, "quantize": str, "accumulation": int}
_FLAGS |= dict.fromkeys(("checkpointing", "chunked_loss", "compile"), bool)
# A CPU's job is sized so that a model of 100M parameters ends in minutes on two cores.
_CPU_BATCHES = {Kind.CAUSAL: 2, Kind.MASKED: 2, Kind.SEQ2SEQ: 4, Kind.CLASSIFIER: 8}
_CPU_BATCHES |= {Kind.IMAGES: 4, Kind.SPEECH: 1}
# A vision transformer costs several times what a ResNet does.
_CPU_BATCH_OF_PATCHES = 2
_CPU_LENGTH, _CPU_LONG_LENGTH, _CPU_STEPS = 64, 128, 24
_GPU_BATCH, _GPU_LENGTH, _GPU_STEPS = 8, 512, 100
# `Trainer`'s own.
_USUAL_LR = 5e-5


@dataclass(frozen=True)
class Job:
    """What to train, on what, and at which size. `sized_for` chooses each number that is 0."""

    # `hf://NAME` or a folder. Without one, the built-in transformer trains on `data`.
    model: str = ""
    # A file's path. Without one it trains on the bundled text.
    data: str | None = None
    # By role, the columns that the user has named.
    columns: dict[str, str] = field(default_factory=dict, hash=False)
    batch: int = 0
    length: int = 0
    steps: int = 0
    lr: float = 0
    # Its adapters' rank, or 0 to train all weights. Without targets, each linear layer has one.
    lora: int = 0
    lora_targets: Sequence[str] = ()
    # The format of the frozen linear layers, if they are quantised.
    quantize: str = ""
    checkpointing: bool = False
    chunked_loss: bool = False
    # Batches for an update, on each card.
    accumulation: int = 1
    # Several are FSDP's shards.
    gpus: int = 1
    # Whether to time it under torch.compile too.
    compile: bool = False

    @classmethod
    def parse(cls, model: str = "", columns: Sequence[str] = (), **flags: object) -> "Job":
        """Check the values of the flags. One that was not given is None."""
        given: dict[str, Any] = {name: x for name, x in flags.items() if x is not None}
        for name, (low, high) in _RANGES.items():
            if not low <= given.get(name, low) <= high:
                raise InputError(f"--{name} {given[name]}: give a number from {low} to {high:,}")
        if not 0 < given.get("lr", 1) < math.inf:
            raise InputError(f"--lr must be a number above 0, such as 5e-5, not {given['lr']:g}")
        if "quantize" in given:
            given["quantize"] = choose(given["quantize"], ["nf4"], "--quantize format")
        if "lora_targets" in given:
            given["lora_targets"] = tuple(given["lora_targets"].replace(",", " ").split())
            if not given["lora_targets"]:
                raise InputError("--lora-targets is empty: name modules, as in q_proj,v_proj")
        return cls(model, columns=dict(map(_column, columns)), **given)

    @classmethod
    def of_flags(cls, flags: Sequence[tuple[str, str]]) -> "Job":
        """Read back the `flags` of a stored command."""
        given = {flag.removeprefix("--").replace("-", "_"): value for flag, value in flags}
        own = {n: kind is bool or kind(given[n]) for n, kind in _FLAGS.items() if n in given}
        return cls.parse("", [value for flag, value in flags if flag == "--column"], **own)

    @property
    def flags(self) -> list[tuple[str, str]]:
        """Each flag that it was given, with its value. A switch's is empty."""
        values = vars(self) | {"lora_targets": ",".join(self.lora_targets)}
        given = [
            (f"--{name.replace('_', '-')}", "" if kind is bool else str(values[name]))
            for name, kind in _FLAGS.items()
            if values[name] and values[name] != getattr(Job, name)
        ]
        return given + [("--column", f"{role}={name}") for role, name in self.columns.items()]

    def checked(self) -> "Job":
        """Refuse flags that do not go together."""
        if self.quantize and not self.lora:
            raise InputError(
                f"weights in {self.quantize} cannot be trained themselves: add --lora 16"
            )
        if self.lora_targets and not self.lora:
            raise InputError("--lora-targets needs a rank: add --lora 16")
        return replace(self, lora_targets=()) if [*self.lora_targets] == ["all-linear"] else self

    @property
    def tokens(self) -> int:
        """In one update, on all cards."""
        return self.batch * self.length * self.accumulation * self.gpus

    def sized_for(self, found: Pretrained, *, on_a_cpu: bool, has_long_rows: bool = False) -> "Job":
        """Chats, prompts with a context and transcripts have long rows."""
        positions, batch, usual = found.positions, _GPU_BATCH, _GPU_LENGTH
        if on_a_cpu:
            has_patches = found.kind is Kind.IMAGES and hasattr(found.config, "patch_size")
            batch = _CPU_BATCH_OF_PATCHES if has_patches else _CPU_BATCHES[found.kind]
            usual = _CPU_LONG_LENGTH if has_long_rows else _CPU_LENGTH
        if positions and self.length > positions:
            raise InputError(
                f"--length {self.length} is past the {positions:,} positions of {found.given}: "
                f"give {positions} or less"
            )
        return replace(
            self,
            batch=self.batch or batch,
            length=self.length or min(usual, positions or usual),
            steps=self.steps or (_CPU_STEPS if on_a_cpu else _GPU_STEPS),
            lr=self.lr or _USUAL_LR,
        )


def _column(given: str) -> tuple[str, str]:
    role, _, name = given.partition("=")
    if not name.strip():
        raise InputError(f"--column {quote(given)}: write it as in --column text=review")
    with blaming("--column", given):
        return choose(role, ROLES, "role"), name


def is_fine_tuning(name: str) -> bool:
    return name.startswith(FINE_TUNING_PREFIX) and FINGERPRINT_MARK in name


def is_text_file(name: str) -> bool:
    return FINGERPRINT_MARK in name and not is_fine_tuning(name)


def announce(name: str, job: Job) -> None:
    """Give the job to workers that start from now on, by their environment: runs hold no paths."""
    os.environ[_variable_for(name)] = json.dumps(asdict(job))


def announced(name: str) -> Job:
    if not (given := os.environ.get(_variable_for(name))):
        raise UnavailableError(f"the job {name} is not known here: give its --model and --workload")
    return Job(**json.loads(given))


def _variable_for(name: str) -> str:
    return f"HWBENCH_JOB_{name.rpartition(FINGERPRINT_MARK)[2].upper()}"


def announce_text(path: Path) -> str:
    """Announce the job of a text file, and return its name."""
    if len((text := read_text(path)).encode()) < LEAST_TEXT_BYTES:
        raise InputError(f"it is too short to learn from. Use {LEAST_TEXT_BYTES:,} bytes or more")
    name = fingerprinted(selectable_name(path), text)
    announce(name, Job(data=str(path.resolve())))
    return name


def text_of(name: str) -> str:
    if _variable_for(name) in os.environ and (path := Path(str(announced(name).data))).is_file():
        text = read_text(path)
        if _variable_for(fingerprinted("", text)) == _variable_for(name):
            return text
    raise UnavailableError(f"the text {name} is not here, or has changed: name it with --workload")
