#!/usr/bin/env python3
"""Record runs whose truth is known, on this CPU, for `gate_rates.py`. Needs hwbench installed.

calibrate.py DIR TRIAL NEIGHBOUR

TRIAL is one of:
  nightly, nightly:10     a run of that preset; or one with every kernel 10% slower
  imported                100 tests under pytest-benchmark
  against, against:10     `nightly --against`, unchanged; or with half of the kernels 10% slower
  own, own:5              `--against` on a project's three benchmarks
  bisect, bisect:error    look for a slowdown of 15%, or a loss of accuracy. It records nothing
NEIGHBOUR is `idle`; `bursts`, which copies memory for up to 2 s and rests for up to 1 s; or
`steady`, which never rests.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from zipfile import ZIP_LZMA, ZipFile

_SCRIPTS = Path(__file__).resolve().parent
_RUNS = "hwbench-runs"
_COMMITS = 16
_LONGEST_REST_S = {"idle": None, "bursts": 1, "steady": 0}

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

    slowed = {"slowed_pct": 5 * (kernels.PIECES - 20)}
    return hwbench.Timed(run=run, check=check, details=slowed)
"""
_TESTS = """import hashlib, json, random, re, zlib

import pytest

WORK = {
    "sort": lambda words, text: sorted(words),
    "count": lambda words, text: {word: len(word) for word in words},
    "dumps": lambda words, text: json.dumps(words),
    "findall": lambda words, text: re.findall("[0-4]+", text),
    "split": lambda words, text: text.split("1"),
    "sha": lambda words, text: hashlib.sha256(text.encode()).digest(),
    "deflate": lambda words, text: zlib.compress(text.encode()),
    "floats": lambda words, text: sum(map(float, words)),
    "upper": lambda words, text: [word.upper() for word in words],
    "set": lambda words, text: set(text),
}


@pytest.mark.parametrize("size", range(500, 5001, 500))
@pytest.mark.parametrize("name", WORK)
def test_work(benchmark, name, size):
    chance = random.Random(0)
    words = [str(chance.random()) for _ in range(size)]
    benchmark.pedantic(WORK[name], (words, " ".join(words)), rounds=30, iterations=10)
"""
# It copies more than any cache holds.
_NEIGHBOUR = """import random, time
source, target = bytearray(b"x" * (256 << 20)), bytearray(256 << 20)
while True:
    end = time.monotonic() + random.uniform(0, 2)
    while time.monotonic() < end:
        target[:] = source
    time.sleep(random.uniform(0, {rest}))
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
        "kernels.py": _KERNELS.format(pieces=pieces, dtype=dtype) + _harmless_code(),
    }


def _python(project: Path, *arguments: str) -> str:
    command = [sys.executable, "-P", "-m", *arguments]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(done.stderr)
    return done.stdout


def _plug_in(percent: int, share: float, seed: float) -> dict[str, str]:
    text = (_SCRIPTS / "slowed_kernels.py").read_text()
    return {"slowed.py": f"{text}\nPERCENT, SHARE, SEED = {percent}, {share}, {seed}\n"}


def _nightly(project: Path, percent: int) -> None:
    _commit(project, _plug_in(percent, 1, 0))
    plug_in = ["--benchmark", "slowed"] if percent else []
    _python(project, "hwbench", "run", "nightly", "--device", "cpu", *plug_in)


def _imported(project: Path, _: int) -> None:
    (project / "test_work.py").write_text(_TESTS)
    _python(project, "pytest", "--benchmark-json=out.json")
    _python(project, "hwbench", "import", "out.json", "--out", _RUNS)


def _against(project: Path, percent: int) -> None:
    for root in ("optimizers", "suites"):
        without = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_SCRIPTS.parent / root, project / root, ignore=without)
    rules, seed = "optimizers/hwoptim/rules.py", random.random()
    for own in (0, percent):
        files = {rules: (_SCRIPTS.parent / rules).read_text() + _harmless_code()}
        _commit(project, files | _plug_in(own, 0.5, seed))
    _against_the_parent(project, "nightly", *(["--benchmark", "slowed"] if percent else []))


def _own(project: Path, percent: int) -> None:
    for own in (0, percent):
        _commit(project, _own_files(pieces=20 + own // 5))
    _against_the_parent(project, "--benchmark", "bench")


def _against_the_parent(project: Path, *suite: str) -> None:
    flags = "--against", "HEAD~1", "--threshold", "3", "--device", "cpu"
    print(_python(project, "hwbench", "run", *suite, *flags).splitlines()[-1])


def _bisect(project: Path, *, error: bool) -> None:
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
    flags = "--benchmark", "bench", "--select", f"kernel={kernel}", "--format", "json"
    build = "--build", f"{sys.executable} -m py_compile kernels.py", "--device", "cpu"
    report = _python(project, "hwbench", "bisect", commits[0], commits[-1], *flags, *build)
    metric = "error" if error else "median_ms"
    own = [change for change in json.loads(report)["changes"] if change["metric"] == metric]
    named = [(step["commit"], step["or_one_of"]) for change in own for step in change["commits"]]
    print("Found" if named == [(commits[culprit], [])] else "Missed")


_TRIALS = {"nightly": _nightly, "imported": _imported, "against": _against, "own": _own}


def record(folder: Path, trial: str, neighbour: str) -> None:
    """Add an archive of the trial's run files to the folder. Its comment is the time it took."""
    kind, _, change = trial.partition(":")
    rest = _LONGEST_REST_S[neighbour]
    busy = [sys.executable, "-c", "" if rest is None else _NEIGHBOUR.format(rest=rest)]
    with tempfile.TemporaryDirectory() as scratch:
        project, began = Path(scratch), time.monotonic()
        with subprocess.Popen(busy) as process:
            try:
                if kind == "bisect":
                    _bisect(project, error=bool(change))
                    return
                _TRIALS[kind](project, int(change or 0))
            finally:
                process.kill()
        folder.mkdir(parents=True, exist_ok=True)
        name = f"{kind}-{neighbour}-{time.strftime('%Y%m%d%H%M%S')}.zip"
        with ZipFile(folder / name, "w", ZIP_LZMA) as archive:
            archive.comment = f"{time.monotonic() - began:.0f}".encode()
            for path in sorted((project / _RUNS).glob("*.jsonl")):
                archive.write(path, path.name)


def main() -> None:
    match sys.argv[1:]:
        case [folder, trial, neighbour] if (
            trial.partition(":")[0] in (*_TRIALS, "bisect") and neighbour in _LONGEST_REST_S
        ):
            record(Path(folder), trial, neighbour)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
