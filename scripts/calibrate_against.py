#!/usr/bin/env python3
"""Measure how often `run --against` and `bisect` are wrong on this CPU. Needs hwbench installed.

calibrate_against.py DIR TRIAL COUNT [busy]   add so many trials to DIR, beside a busy process
calibrate_against.py DIR                      print the rates of all the trials in DIR

TRIAL is `bisect-time`, `bisect-error`, or SUBJECT-unchanged or SUBJECT-slowed. SUBJECT is `own`,
a project's three benchmarks without a control; `nightly`; or `small`, that preset's small tensors.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from hwbench.grouping import grouped

_SCRIPTS = Path(__file__).resolve().parent
_OWN = ["bench.toml", "--benchmark", "bench"]
_SUITES = {
    "own": _OWN,
    "nightly": ["nightly"],
    "small": ["nightly", "--select", "shapes=many-small"],
}
_TRIALS = [f"{subject}-{change}" for subject in _SUITES for change in ("unchanged", "slowed")]
_TRIALS += ["bisect-time", "bisect-error"]
_COMMITS = 16

# Each kernel works through 20 pieces, so one more is 5% more work, and three more are 15%. None
# allocates much, because the number of page faults would not grow in proportion.
_KERNELS = """import torch

PIECES = {pieces}
DTYPE = torch.{dtype}


def norm(pieces):
    return [x.div_(x.norm(dim=-1, keepdim=True)) for x in pieces[:PIECES]]


def product(pieces):
    return [x @ x.T for x in pieces[:PIECES]]


def average(pieces):
    return [[x.to(DTYPE).lerp(x.to(DTYPE), 0.1) for x in piece] for piece in pieces[:PIECES]]
"""
_BENCHMARK = """import hwbench

SHAPES = {"norm": (128, 1024), "product": (160, 512), "average": (10, 64)}


@hwbench.benchmark(axes={"kernel": list(SHAPES)}, metrics={"error": ("", "lower")})
def own(case):
    import kernels
    import torch

    name = case["kernel"]
    pieces = [torch.randn(SHAPES[name]) for _ in range(23)]
    pieces = [list(piece) for piece in pieces] if name == "average" else pieces

    def run():
        return getattr(kernels, name)(pieces)

    def check():
        if name == "average":
            return {"error": float((run()[0][0] - pieces[0][0]).abs().max())}

    return hwbench.Timed(run=run, check=check)
"""
# It copies more than any cache holds for up to two seconds, and then rests for up to one.
_NEIGHBOUR = """import random, time
source, target = bytearray(b"x" * (256 << 20)), bytearray(256 << 20)
while True:
    end = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < end:
        target[:] = source
    time.sleep(random.uniform(0, 1))
"""


def _commit(project: Path, files: Mapping[str, str]) -> str:
    for name, text in files.items():
        (project / name).write_text(text)
    git = ["git", "-C", str(project), "-c", "user.name=t", "-c", "user.email=t@localhost"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-q", "-m", "A change"]):
        subprocess.run([*git, *step], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def _harmless_code() -> str:
    """Real commits move later code and data about, so unchanged ones here do too."""
    count = random.randrange(1, 20)
    return "".join(f"\n\ndef _unused_{random.getrandbits(32)}():\n    pass\n" for _ in range(count))


def _own_files(pieces: int = 20, dtype: str = "float32") -> dict[str, str]:
    return {
        "bench.py": _BENCHMARK,
        "bench.toml": 'version = 1\n[[benchmark]]\nname = "own"\n',
        "kernels.py": _KERNELS.format(pieces=pieces, dtype=dtype) + _harmless_code(),
    }


def _hwbench(project: Path, *arguments: str) -> Any:
    command = [str(Path(sys.executable).with_name("hwbench")), *arguments]
    command += ["--device", "cpu", "--format", "json"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def _against(project: Path, subject: str, runs: Path, *, slowed: bool) -> dict[str, Any]:
    suite = _SUITES[subject]
    if subject == "own":
        _commit(project, _own_files())
        _commit(project, _own_files(pieces=21 if slowed else 20))
    else:
        for root in ("optimizers", "suites"):
            without = shutil.ignore_patterns("__pycache__")
            shutil.copytree(_SCRIPTS.parent / root, project / root, ignore=without)
        plug_in = (_SCRIPTS / "slowed_kernels.py").read_text()
        rules = "optimizers/hwoptim/rules.py"
        for factor in (1.0, 1.05):
            files = {rules: (_SCRIPTS.parent / rules).read_text() + _harmless_code()}
            _commit(project, files | {"slowed.py": f"{plug_in}\nSLOWDOWN = {factor}\n"})
        suite = [*suite, "--benchmark", "slowed"] if slowed else suite
    flags = "--against", "HEAD~1", "--threshold", "3", "--out", str(runs)
    report = _hwbench(project, "run", *suite, *flags)
    judged = [change for change in report["changes"] if change["verdict"] != "not judged"]
    times = {c["case"]: [c["verdict"], c["percent"]] for c in judged if c["unit"] == "ms"}
    return {"alarm": report["regression"], "times": times}


def _bisect(project: Path, *, error: bool) -> dict[str, Any]:
    """The commit that does not build is anywhere but at the ends, the culprit and its parent."""
    culprit = random.randrange(1, _COMMITS)
    broken = random.choice([n for n in range(1, _COMMITS - 1) if n not in (culprit - 1, culprit)])
    commits = []
    for number in range(_COMMITS):
        worse = _own_files(dtype="bfloat16") if error else _own_files(pieces=23)
        files = worse if number >= culprit else _own_files()
        files["kernels.py"] += "def (" if number == broken else ""
        commits.append(_commit(project, files))
    kernel = "average" if error else random.choice(["norm", "product", "average"])
    flags = "--select", f"kernel={kernel}"
    build = "--build", f"{sys.executable} -m py_compile kernels.py"
    report = _hwbench(project, "bisect", commits[0], commits[-1], *_OWN, *flags, *build)
    own = [c for c in report["changes"] if c["metric"] == ("error" if error else "median_ms")]
    named = [(step["commit"], step["or_one_of"]) for change in own for step in change["commits"]]
    return {"found": named == [(commits[culprit], [])], "skipped": len(report["skipped"])}


@contextmanager
def _neighbour(*, busy: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR if busy else ""]) as process:
        try:
            yield
        finally:
            process.kill()


def add_trial(folder: Path, trial: str, *, busy: bool) -> None:
    subject, _, change = trial.partition("-")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as project, _neighbour(busy=busy):
        began = time.monotonic()
        if subject == "bisect":
            result = _bisect(Path(project), error=change == "error")
        else:
            result = _against(Path(project), subject, folder / "runs", slowed=change == "slowed")
        result |= {"trial": trial, "busy": busy, "seconds": time.monotonic() - began}
    with (folder / "trials.jsonl").open("a") as file:
        print(json.dumps(result), file=file)


def print_rates(folder: Path) -> None:
    trials = list(map(json.loads, (folder / "trials.jsonl").read_text().splitlines()))
    for (trial, busy), own in sorted(grouped(trials, lambda t: (t["trial"], t["busy"])).items()):
        times = [(case, *found) for t in own for case, found in t.get("times", {}).items()]
        if trial.startswith("bisect"):
            rates = f"found in {sum(t['found'] for t in own)} of {len(own)}"
        elif trial.endswith("slowed"):
            caught = sum(verdict == "slower" for _, verdict, _ in times)
            typical = median(percent for *_, percent in times)
            rates = f"{caught} of {len(times)} cases caught in {len(own)} pairs, at {typical:+.1f}%"
        else:
            unsure = sum(verdict == "inconclusive" for _, verdict, _ in times)
            rates = f"{sum(t['alarm'] for t in own)} false alarms in {len(own)} pairs"
            rates += f"; {unsure} of {len(times)} cases inconclusive"
        seconds = [t["seconds"] for t in own]
        place = "busy" if busy else "quiet"
        print(f"{trial}, {place}: {rates}; {median(seconds):.0f} s, at most {max(seconds):.0f} s")


def main() -> None:
    match sys.argv[1:]:
        case [folder] if Path(folder, "trials.jsonl").is_file():
            print_rates(Path(folder))
        case [folder, trial, count, *busy] if (
            trial in _TRIALS and count.isdigit() and busy in ([], ["busy"])
        ):
            for _ in range(int(count)):
                add_trial(Path(folder).resolve(), trial, busy=bool(busy))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
