"""Run files: one header line, then one line per record, in strict JSON and only appended to."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from cattrs import BaseValidationError, transform_error
from cattrs.preconf.json import make_converter

from hwbench.errors import HOW_TO_UPGRADE, InputError
from hwbench.store.files import append_durably, naming, own_name, refuse_git_leftovers, write_whole
from hwbench.store.schema import FORMAT_VERSION, SUFFIX, AxisValue, Header, Record, Run

T = TypeVar("T", Header, Record)

DEFAULT_OUT = Path("hwbench-runs")
MAX_RUN_FILE_MIB = 256
_START_WITHIN_BYTES = 1000


def spell_float(value: float) -> float | str:
    """Spell NaN and infinity for `float()`. JSON lacks them, and null means "not measured"."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def spell_floats(value: Any) -> Any:
    """Spell each float that is not finite, within lists and mappings too."""
    if isinstance(value, Mapping):
        return {name: spell_floats(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(spell_floats, value))
    return spell_float(value) if isinstance(value, float) else value


_converter = make_converter()
_converter.register_unstructure_hook(float, spell_float)
_converter.register_unstructure_hook(AxisValue, spell_floats)
# Most of a long history is samples and metrics. These hooks spare a dispatch for each number.
_converter.register_structure_hook_func(
    lambda kind: kind == list[float], lambda values, _: list(map(float, values))
)
_converter.register_structure_hook_func(
    lambda kind: kind == float | None, lambda value, _: None if value is None else float(value)
)


def encode(item: Header | Record) -> str:
    return json.dumps(_converter.unstructure(item), allow_nan=False, separators=(",", ":")) + "\n"


def run_path(folder: Path, header: Header) -> Path:
    """Choose a run's file. It may replace a run, even a torn one, but nothing else."""

    def is_a_run(path: Path) -> bool:
        start = _start_of(path)
        return b'"format_version"' in start or encode(header).encode().startswith(start)

    return own_name(folder / f"{header.run_id}{SUFFIX}", is_a_run)


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(_START_WITHIN_BYTES)
    return b""


def create_run_file(folder: Path, header: Header, records: Iterable[Record] = ()) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = run_path(folder, header)
    write_whole(path, "".join([encode(header), *map(encode, records)]).encode())
    return path


def append_records(path: Path, records: Iterable[Record]) -> None:
    append_durably(path, "".join(map(encode, records)).encode())


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Lock a run's file, as two processes on one run would spoil each other's timings."""
    with path.open("ab") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{path}: is still being run. Wait, or stop that run") from None
            except OSError:
                pass  # Some cluster file systems have no locks.
        yield


def mend_last_line(path: Path) -> None:
    """Get ready to append: end a whole last line, and cut off a torn one."""
    with naming(path), path.open("r+b") as file:
        content = file.read().rstrip()
        start = len(content) - len(content.splitlines()[-1])
        if _parse(content[start:]) is None:
            file.truncate(start)
        else:
            file.truncate(len(content))
            file.seek(0, os.SEEK_END)
            file.write(b"\n")


def read_run(path: Path) -> Run:
    return run_in(bytes_of(path), path)


def bytes_of(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path}: no such run file. `hwbench run` prints the path of each one")
    if path.stat().st_size > MAX_RUN_FILE_MIB << 20:
        raise InputError(f"{path}: over the limit of {MAX_RUN_FILE_MIB} MiB for a run file")
    return path.read_bytes()


def run_in(content: bytes, path: Path) -> Run:
    try:
        return _parse_run(path, content)
    except InputError:
        refuse_git_leftovers(content, path)
        raise


def _parse_run(path: Path, content: bytes) -> Run:
    numbered = enumerate(content.splitlines(), 1)
    lines = [(number, line) for number, line in numbered if line.strip()]

    if not lines:
        raise InputError(f"{path}: not a run file, as it is empty. Restore or remove it")
    run = Run(_read_header(path, *lines[0]), path=path)

    for number, line in lines[1:]:
        if (record := _as_written(line)) and record.kind == "case":
            run.add(record)
            continue
        fields, where = _parse(line), f"{path}, line {number}"
        if fields is None:
            if number != lines[-1][0]:
                raise InputError(f"{where}: not a JSON object. Restore or delete that line")
        elif fields.get("kind") == "header":
            raise InputError(f"{where}: a second run begins here. Keep each run in its own file")
        elif fields.get("kind") in ("case", "noise"):
            run.add(_decode(fields, Record, where))
    return run


def _read_header(path: Path, number: int, line: bytes) -> Header:
    first = _parse(line)
    if not first or first.get("kind") != "header" or type(first.get("format_version")) is not int:
        raise InputError(
            f"{path}: not a run file, as it does not begin with hwbench's header. "
            f"Give a {SUFFIX} file that `hwbench run` or `hwbench import` wrote"
        )
    if first["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: has format version {first['format_version']}, and this hwbench reads up to "
            f"{FORMAT_VERSION}. {HOW_TO_UPGRADE}"
        )
    return _decode(first, Header, f"{path}, line {number}")


def _as_written(line: bytes) -> Record | None:
    """Read a record that is as `encode` writes it, with only finite numbers, five times as fast."""
    try:
        # The kind has a default, but a line must state it.
        return _strict_decoder()(line) if line.startswith(b'{"kind":') else None
    except (ValueError, RecursionError):
        return None


@cache
def _strict_decoder() -> Callable[[bytes], Record | None]:
    try:
        from msgspec.json import Decoder
    except ImportError:
        # A machine on which nothing can be installed must still measure.
        return lambda line: None
    return Decoder(Record).decode


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _decode(fields: dict[str, Any], kind: type[T], where: str) -> T:
    """Build a header or a record. Keys that this version does not know are skipped."""
    try:
        return _converter.structure(fields, kind)
    except BaseValidationError as error:
        cause = transform_error(error)[0]
        raise InputError(f"{where}: {cause}. Restore the file from a copy") from None


def may_be_a_run_since(path: Path, moment: datetime, *, if_undated: bool) -> bool:
    """Judge a file that cannot be read by its first line or its name, which may date it."""
    start = _start_of(path)
    with suppress(ValueError, TypeError):
        if stated := re.search(rb'"started": ?"([^"]+)"', start):
            return datetime.fromisoformat(stated[1].decode()) >= moment
    with suppress(ValueError):
        named = datetime.strptime(path.name[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        return named >= moment.replace(microsecond=0)
    # Other programs keep JSON Lines too.
    first = _parse(start.partition(b"\n")[0])
    is_ours = first is None or first.get("kind") in ("header", "case")
    return if_undated and is_ours and not path.is_dir()
