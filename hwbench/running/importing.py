"""Turn pytest-benchmark's JSON into a run."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cattrs import BaseValidationError, Converter, transform_error

from hwbench.errors import InputError, quote
from hwbench.planning.fingerprints import fingerprinted
from hwbench.store.files import refuse_git_leftovers
from hwbench.store.privacy import FOLDERS, PERSONAL_FOLDERS, anonymous_id, scrub
from hwbench.store.runfile import MAX_RUN_FILE_MIB
from hwbench.store.schema import (
    Axes,
    AxisValue,
    Commit,
    Device,
    Header,
    Metric,
    Plan,
    PlannedCase,
    Record,
    Run,
    Settings,
)
from hwbench.timing.statistics import median_with_interval
from hwbench.wording import counted

_MOST_SAMPLES_KEPT = 1000
_FEWEST_FOR_AN_INTERVAL = 6
_LONGEST_NAME = 200
_HOW = "Give a file that `pytest --benchmark-json FILE` wrote"


@dataclass(frozen=True)
class _Stats:
    """In seconds for one call. `data` is left out of saved runs unless it was asked for."""

    median: float
    rounds: int
    data: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Entry:
    fullname: str
    stats: _Stats
    param: str | None = None
    params: dict[str, Any] | None = None
    extra_info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Document:
    machine_info: dict[str, Any]
    benchmarks: list[_Entry]
    datetime: str
    version: str = "unknown"
    commit_info: dict[str, Any] = field(default_factory=dict)


def import_run(path: Path) -> Run:
    """The same results always give the same run id, so importing them twice adds nothing."""
    fields = _fields_in(path)
    try:
        document = Converter().structure(fields, _Document)
        started = datetime.fromisoformat(document.datetime)
        # Before version 5 it wrote UTC without saying so.
        started = (started if started.tzinfo else started.replace(tzinfo=UTC)).astimezone(UTC)
        records = list(map(_record, document.benchmarks))
    except BaseValidationError as error:
        raise InputError(f"{path}: {transform_error(error)[0]}. {_HOW}") from None
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: {error}. {_HOW}") from None
    if not records:
        raise InputError(f"{path}: holds no benchmark. Run pytest without --benchmark-skip")

    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    cases = [PlannedCase(record.benchmark, 1, record.axes, compared=()) for record in records]
    header = Header(
        run_id=f"{started:%Y%m%d-%H%M%S}-imported-{digest[:6]}",
        started=started.isoformat(timespec="milliseconds"),
        command=["hwbench", "import", path.name],
        commit=_commit(document.commit_info),
        packages=_packages(document),
        device=_device(document),
        plan=Plan("pytest-benchmark", Settings(), cases, former_names=_former_names(document)),
    )
    run = Run(header)
    for record in records:
        if record.key in run.records:
            raise InputError(f"{path}: has two results for {quote(record.group)}. Keep one")
        run.add(record)
    return run


def _fields_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file. {_HOW}")
    if path.stat().st_size > MAX_RUN_FILE_MIB << 20:
        raise InputError(
            f"{path}: over the limit of {MAX_RUN_FILE_MIB} MiB. "
            "`pytest --benchmark-save NAME` leaves the rounds out"
        )
    try:
        fields = json.loads(content := path.read_bytes())
    except (ValueError, RecursionError) as error:
        refuse_git_leftovers(content, path)
        raise InputError(f"{path}: cut short, or not JSON ({error}). {_HOW}") from None
    if not isinstance(fields, dict) or not {"machine_info", "benchmarks"} <= fields.keys():
        raise InputError(f"{path}: not pytest-benchmark's JSON. {_HOW}")
    return fields


def _record(entry: _Entry) -> Record:
    stats, name = entry.stats, entry.fullname
    if not all(0 <= seconds < math.inf for seconds in (stats.median, *stats.data)):
        raise ValueError(f"{quote(name)} has a time that is negative or not finite")
    test, *param = map(_private, _names_in(entry))
    # The parameters' id is the same in every run. Their values may be objects with an address.
    axes: Axes = {"param": param[0]} if param else {}
    case = PlannedCase(test, 1, axes, compared=())

    times = {"median_ms": stats.median}
    if len(stats.data) >= _FEWEST_FOR_AN_INTERVAL:
        _, times["median_low_ms"], times["median_high_ms"] = median_with_interval(stats.data)
    metrics = {key: Metric(1e3 * value, "ms", "lower", "imported") for key, value in times.items()}
    metrics["rounds"] = Metric(stats.rounds, "", "neither", "imported")
    details = _plain("param_", entry.params or {}) | _plain("extra_", entry.extra_info)
    samples = {"time_ms": _thinned(stats.data)} if stats.data else {}
    if control := _control_seconds(entry):
        samples["control_ms"] = _thinned(control)
    return Record(
        benchmark=case.benchmark,
        method_version=case.method_version,
        axes=axes,
        group=case.group,
        status="ok",
        metrics=metrics,
        details=details,
        samples=samples,
    )


def _control_seconds(entry: _Entry) -> list[float]:
    given = entry.extra_info.get("hwbench_control_s")
    if given is None or not entry.stats.data:
        return []
    if not (
        isinstance(given, list)
        and len(given) == len(entry.stats.data)
        and all(type(seconds) in (int, float) and 0 < seconds < math.inf for seconds in given)
    ):
        raise ValueError(
            f"{quote(entry.fullname)} needs a time for each round in hwbench_control_s"
        )
    return given


def _thinned(seconds: list[float]) -> list[float]:
    """In milliseconds. A fast test has a million rounds, and the metrics have used them all."""
    stride = math.ceil(len(seconds) / _MOST_SAMPLES_KEPT)
    return [float(f"{1e3 * value:.7g}") for value in seconds[::stride]]


def _names_in(entry: _Entry) -> list[str]:
    """The test's name, and its parameters' id if it has one."""
    if entry.param is None:
        return [entry.fullname]
    return [entry.fullname.removesuffix(f"[{entry.param}]"), entry.param]


def _private(name: str, folders: re.Pattern[str] = PERSONAL_FOLDERS) -> str:
    """Without those folders. A hash keeps apart the names that differed only in them."""
    if len(name) <= _LONGEST_NAME and not folders.search(name):
        return name
    return fingerprinted(folders.sub("", name)[:_LONGEST_NAME], name)


def _former_names(document: _Document) -> dict[str, str]:
    """Stored runs have these for ids that only look like paths, such as `/api/users`."""
    names = (name for entry in document.benchmarks for name in _names_in(entry))
    pairs = ((_private(name), _private(name, FOLDERS)) for name in names)
    return {name: former for name, former in pairs if name != former}


def _plain(prefix: str, values: dict[str, Any]) -> Axes:
    """The prefix keeps someone's `device` or `status` out of our columns of that name."""
    return {
        prefix + name: scrub(value, PERSONAL_FOLDERS) if isinstance(value, str) else value
        for name, value in values.items()
        if isinstance(value, AxisValue)
        and not name.startswith("hwbench_")
        and not str(value).startswith("UNSERIALIZABLE[")
    }


def _commit(info: dict[str, Any]) -> Commit | None:
    if info.get("id") in (None, "", "unversioned", "unknown"):
        return None
    return Commit(str(info["id"]), bool(info.get("dirty")))


def _packages(document: _Document) -> dict[str, str]:
    machine = document.machine_info
    packages = {"python": str(machine.get("python_version", "unknown"))}
    if (kind := str(machine.get("python_implementation", "CPython"))) != "CPython":
        packages[kind.lower()] = str(machine.get("python_implementation_version", "unknown"))
    if isinstance(more := machine.get("hwbench_packages"), dict):
        packages |= {name: str(version) for name, version in more.items()}
    return packages | {"pytest-benchmark": document.version}


def _device(document: _Document) -> Device:
    machine = document.machine_info
    cpu = machine["cpu"] if isinstance(machine.get("cpu"), dict) else {}
    names = cpu.get("brand_raw"), cpu.get("brand"), machine.get("processor"), machine.get("machine")
    name = " ".join(str(next(filter(None, names), "unknown CPU")).split())
    count = cpu["count"] if type(cpu.get("count")) is int else 0
    own = machine.get("hwbench_device")
    processor = f"{name}, {counted(count, 'CPU')}" if count > 0 else name
    return Device(
        device_class=str(own) if own else processor,
        id=anonymous_id(f"{machine.get('node')!r} {name!r}"),
        spec="cpu",
        memory_bytes=0,
        cache_bytes=None,
        threads=count,
        details={"system": f"{machine.get('system', '')} {machine.get('machine', '')}".strip()},
    )
