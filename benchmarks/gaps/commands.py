"""The rows that are whole processes: a first step, and each command of hwbench."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gaps import Checkout, Row, Work
from examples import gate
from tests.processes import CHECKOUT, environment, python
from tests.tracking.long_history import write_history

FIRST_STEP = """
import torch
w = torch.ones(67, 71, dtype=torch.{dtype})
w.grad = torch.ones_like(w){sparse}
{make}.step()
"""
TRAINING = """
import torch
layers = [torch.nn.TransformerEncoderLayer({width}, 3, 3 * {width}) for _ in range(3)]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range({steps}):
    model(torch.randn(29, 7, {width})).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
# The least that a command which reads runs could do.
PARSING = """
import json, pathlib, sys, numpy, rich.console, typer
for path in map(pathlib.Path, sys.argv[1:]):
    for file in [path] if path.is_file() else path.glob("*.jsonl"):
        for line in file.open():
            json.loads(line)
"""
RESULTS = CHECKOUT / "results"

# An argument, or a call that makes an input and gives its path.
Argument = str | Path | Callable[[], Path]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="hwbench-gaps-")


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@cache
def _file(name: str, text: str) -> Path:
    (path := _new_folder() / name).write_text(text)
    return path


@cache
def _history(nights: int, cases: int) -> Path:
    write_history(folder := _new_folder(), nights, cases)
    return folder


def _night(cases: int, which: int) -> Path:
    return sorted(_history(4, cases).iterdir())[which]


def _timings(tests: int) -> Path:
    stats = {"median": 1e-3, "rounds": 101, "data": [1e-3 + n * 1e-7 for n in range(-50, 51)]}
    listed = [{"name": f"t{n}", "fullname": f"t.py::t{n}", "stats": stats} for n in range(tests)]
    document = {"machine_info": {}, "datetime": "2026-01-01T00:00", "benchmarks": listed}
    return _file("timings.json", json.dumps(document))


def _llama(layers: int, heads: int) -> Path:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    config |= {"hidden_size": 128 * heads, "intermediate_size": 344 * heads}
    return _file("config.json", json.dumps(config)).parent


def _commit_a_slowdown(folder: Path) -> None:
    gate.git(folder, "init", "--quiet")
    (folder / "bench.py").write_text(gate.BENCHMARK)
    for kernel in (gate.KERNEL, gate.KERNEL + "\n", gate.SLOWER_KERNEL):
        (folder / "kernel.py").write_text(kernel)
        gate.git(folder, "add", ".")
        gate.git(folder, "commit", "--quiet", "--no-gpg-sign", "--message", "Change the kernel")


def _process(
    arguments: tuple[Argument, ...],
    checkout: Checkout | None = None,
    *,
    label: str = "",
    status: int = 0,
    emptied: str | None = None,
    kept: str | None = None,
    fill: Callable[[Path], None] | None = None,
) -> Work:
    """Run Python in a new folder. `emptied` and `kept` are variables that name a cache."""
    folder = _new_folder()
    given = [argument() if callable(argument) else argument for argument in arguments]
    caches = {emptied: folder / "cache", kept: _new_folder()}
    variables = environment(**{name: str(path) for name, path in caches.items() if name})
    if checkout:
        variables["PYTHONPATH"] = os.pathsep.join(map(str, checkout.roots))

    def prepare() -> None:
        shutil.rmtree(folder)
        folder.mkdir()
        if fill:
            fill(folder)

    def run() -> None:
        finished = python(*given, env=variables, cwd=folder, timeout=None)
        if finished.returncode != status or "Traceback" in finished.stderr:
            raise RuntimeError(f"exit status {finished.returncode}\n{finished.stderr}")

    return Work(run, prepare, label)


def _first_steps() -> Iterator[Row]:
    def script(make: str, dtype: str = "float32", sparse: str = "") -> str:
        return FIRST_STEP.format(make=make, dtype=dtype, sparse=sparse)

    fused = "-c", script("torch.optim.AdamW([w], fused=True)")
    peer = partial(_process, fused, label="fused AdamW")
    lean = "hwoptim.AdamW([w], state_dtype='int8', weight_update='master24')"
    for title, code in {
        "AdamW fp32": script("hwoptim.AdamW([w])"),
        "AdamW bf16 master24 int8": script(lean, "bfloat16"),
        "RowwiseAdagrad": script("hwoptim.RowwiseAdagrad([w])", sparse=".to_sparse(1)"),
    }.items():
        ours = partial(_process, ("-c", "import hwoptim" + code))
        yield Row(f"first step of {title}, compiled before", ours, peer)
        empty = partial(ours, emptied="NUMBA_CACHE_DIR")
        yield Row(f"first step of {title}, empty compile cache", empty, peer)


def _command(
    title: str,
    *arguments: Argument,
    least: tuple[str, tuple[Argument, ...]] | None = None,
    is_long: bool = False,
    **options: object,
) -> Row:
    """`least` names its ceiling: a process that does only what the command cannot avoid."""
    ours = partial(_process, ("-m", "hwbench", *arguments), **options)
    ceiling = least and (lambda _: _process(least[1], label=least[0]))
    return Row(f"hwbench {arguments[0]}, {title}", ours, None, ceiling, is_long=is_long)


def _reading(title: str, command: str, *inputs: Argument, flags: str = "", **options) -> Row:
    least = "parsing the JSON", ("-c", PARSING, *inputs)
    if command in ("track", "dashboard") and "kept" not in options:
        options["emptied"] = "XDG_CACHE_HOME"
    return _command(title, command, *inputs, *flags.split(), least=least, **options)


def rows() -> Iterator[Row]:
    yield from _first_steps()
    importing_torch = "importing torch", ("-c", "import torch")
    yield _reading("the commands", "--help")
    yield _reading("the presets", "list")
    yield _command("this host", "info", least=importing_torch)

    quick = next(p for p in sorted(RESULTS.iterdir())[::-1] if '"quick"' in p.read_text()[:20_000])
    for title, runs in {"one run": quick, "results": RESULTS}.items():
        yield _reading(title, "show", runs)
        yield _reading(title, "advise", runs)
        yield _reading(title, "export", runs, flags="--format csv")
        yield _reading(title, "dashboard", runs, flags="--out page.html")
        yield _reading(title, "plot", runs, flags="--out plots", is_long=runs == RESULTS)
    for cases in (11, 503):
        nights = partial(_night, cases, 0), partial(_night, cases, -1)
        yield _reading(f"{cases} cases", "compare", *nights, status=1)
        yield _reading(f"{cases} tests", "import", partial(_timings, cases), flags="--out runs")
    for nights, cases in ((17, 11), (61, 53), (365, 500)):
        title, history = f"{nights} nights of {cases} cases", partial(_history, nights, cases)
        is_long = nights == 365
        for suffix, options in {"": {}, ", read before": {"kept": "XDG_CACHE_HOME"}}.items():
            reading = partial(_reading, title + suffix, is_long=is_long, **options)
            yield reading("track", history, status=1)
            if is_long:
                yield reading("dashboard", history, flags="--out page.html")

    for title, width, steps in (("3 small steps", 33, 3), ("23 larger steps", 201, 23)):
        script = partial(_file, "train.py", TRAINING.format(width=width, steps=steps))
        yield _command(title, "watch", script, least=("the script alone", (script,)))
    if find_spec("transformers"):
        importing = "importing the model", ("-c", "from transformers import LlamaForCausalLM")
        for title, model in {"3 layers": (3, 5), "7B": (32, 32)}.items():
            arguments = "estimate", "--model", partial(_llama, *model)
            yield _command(title, *arguments, least=importing, is_long=title == "7B")

    yield _command("a dry run", "run", "--dry-run", least=importing_torch)
    own, in_a_repository = ("--benchmark", "bench", "--device", "cpu"), {"fill": _commit_a_slowdown}
    yield _command("one case", "run", *own, least=importing_torch, **in_a_repository)
    yield _command("by default", "run", "--device", "cpu", is_long=True)
    gated = partial(_command, "three commits", is_long=True, **in_a_repository)
    yield gated("run", "--against", "HEAD~1", *own, status=1)
    yield gated("bisect", "HEAD~2", "HEAD", *own)
