"""The command line. Commands import what they need themselves, so that `--help` is instant."""

import atexit
import gc
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from hwbench.analysis.export import EXPORTERS, rows_at
from hwbench.cli.terminal import guard_streams, remark, say
from hwbench.errors import BAD_INPUT, FAILED, InputError, choose
from hwbench.running.worker import Worker, WorkerError
from hwbench.store.files import explained, write_whole
from hwbench.store.runfile import DEFAULT_OUT
from hwbench.store.schema import SUFFIX
from hwbench.version import __version__
from hwbench.wording import size
from hwoptim.rules import ELEMENTWISE

# "\b" keeps the lines of a paragraph as they are.
_JOBS = """Which GPU, optimizer kernel and precision is fastest, and does training survive it?

\b
Measure this device   hwbench run
Fine-tune a model     hwbench run finetune --model hf://NAME
Find a NaN            hwbench watch train.py
Choose a GPU          hwbench estimate --model hf://NAME
Check a node          hwbench run health --device all
Gate a change         hwbench run --benchmark MODULE --against main
"""
_MEASURE, _READ, _GATE = "Measure", "Read the results", "Catch regressions"
_JOB, _AGAINST = "Fine-tuning", "Against a revision"
_USUAL, _A_GPU = str(DEFAULT_OUT), "a GPU if there is one"
_RUN, _RUNS = "A run file, or a folder of them.", "Run files, or folders of them."
_SUITE = "A preset, a TOML file, or the name of a benchmark."
_BUILD = "CMD", "A shell command that builds each copy of the repository in place."
_THRESHOLD = "PCT", "The slowdown that is allowed.", "the suite's, or 5"
_INCONCLUSIVE = "Exit with status 1 also if a result is inconclusive, or a run is incomplete."
_SHOW_WARNING = warnings.showwarning

app = typer.Typer(
    help=_JOBS,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _option(
    metavar: str | None, meaning: str, default: str | bool = True, panel: str | None = None
) -> Any:
    """Declare an option. `default` says in words what leaving it out means."""
    return typer.Option(metavar=metavar, help=meaning, show_default=default, rich_help_panel=panel)


def _flag(name: str, meaning: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=meaning, rich_help_panel=panel)


def _argument(meaning: str, default: str | bool = True) -> Any:
    return typer.Argument(help=meaning, show_default=default)


RunPath = Annotated[Path, _argument(_RUN)]
Threshold = Annotated[float | None, _option(*_THRESHOLD)]
Details = Annotated[
    bool, _flag("--details", "Go on, after the answer, with all that lies behind it.")
]
ReportFormat = Annotated[str, _option("table|markdown|json", "The output format.")]


Benchmarks = Annotated[
    list[str] | None,
    _option(
        "MODULE",
        "Load your own benchmarks from this module or file, with no install. Can be repeated.",
    ),
]
Selection = Annotated[
    list[str] | None, _option("AXIS=V1,V2", "Keep only these cases. Can be repeated.")
]
Optimizers = Annotated[
    list[str] | None,
    _option(
        "[RULE=]MODULE:CLASS[,NAME=VALUE...]",
        "Also check and time your optimizer. Can be repeated. RULE is one of: "
        f"{', '.join(ELEMENTWISE)}; or any, for a rule of its own, as in "
        "any=torch.optim:SGD,lr=0.1.",
    ),
]
Models = Annotated[
    list[str] | None,
    _option(
        "hf://NAME|FOLDER|MODULE:FACTORY|FILE",
        "The Hugging Face model that `finetune` trains. Other presets step its shapes, or "
        "those of your nn.Module or safetensors file. Can be repeated.",
    ),
]
Workloads = Annotated[
    list[str] | None,
    _option(
        "MODULE:FUNCTION|FILE",
        "Your own workload, or the text to train on; for `finetune` also a table (JSON, JSON "
        "Lines, CSV, Parquet) of texts or chats, or a folder of images or audio. Can be repeated.",
    ),
]
Lora = Annotated[
    int | None, _option("RANK", "Train adapters of this rank, on a frozen base.", panel=_JOB)
]
LoraTargets = Annotated[
    str | None, _option("A,B", "The modules with adapters.", "every linear layer", _JOB)
]
Quantize = Annotated[
    str | None, _option("nf4", "Keep the frozen base in 4 bits, as QLoRA does.", panel=_JOB)
]
Checkpointing = Annotated[
    bool, _flag("--checkpointing", "Compute each layer again in the backward pass.", _JOB)
]
Accumulation = Annotated[int, _option("N", "Batches for an update.", panel=_JOB)]
ChunkedLoss = Annotated[bool, _flag("--chunked-loss", "Never hold all the logits at once.", _JOB)]


def _command(
    panel: str, example: str, **settings: bool
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Declare a command by an example of it, whose first word is its name."""
    name = example.split()[0]
    epilog = f"Example: hwbench {example}"
    return app.command(name, rich_help_panel=panel, epilog=epilog, context_settings=settings)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"hwbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that come before any command."""


@_command(_MEASURE, "run optimizers --select dtype=bf16 --budget 300")
def run(
    suite: Annotated[str | None, _argument(_SUITE, "quick, or all of --benchmark")] = None,
    device: Annotated[str | None, _option(None, "cpu, cuda, cuda:N or all.", _A_GPU)] = None,
    select: Selection = None,
    out: Annotated[Path | None, _option("DIR", "Where results go.", _USUAL)] = None,
    budget: Annotated[float | None, _option("SECONDS", "Stop measuring after this long.")] = None,
    resume: Annotated[Path | None, _option("FILE", "Finish an interrupted run.")] = None,
    dry_run: Annotated[bool, _flag("--dry-run", "Estimate the time, and list the cases.")] = False,
    optimizer: Optimizers = None,
    model: Models = None,
    workload: Workloads = None,
    ray: Annotated[
        str | None,
        _option("ADDRESS", "Run on every device of this Ray cluster: HOST:PORT or auto."),
    ] = None,
    details: Details = False,
    batch: Annotated[
        int | None, _option(None, "Rows in a batch.", "1 to 8 on a CPU, 8 on a GPU", _JOB)
    ] = None,
    length: Annotated[
        int | None,
        _option(None, "The most tokens in a row.", "64 or 128 on a CPU, 512 on a GPU", _JOB),
    ] = None,
    steps: Annotated[
        int | None,
        _option(
            None,
            "Steps in a run. The default stops at three epochs.",
            "24 on a CPU, 100 on a GPU",
            _JOB,
        ),
    ] = None,
    lr: Annotated[
        float | None, _option(None, "The first learning rate.", "5e-5, or with --lora 2e-4", _JOB)
    ] = None,
    lora: Lora = None,
    lora_targets: LoraTargets = None,
    quantize: Quantize = None,
    checkpointing: Checkpointing = False,
    accumulation: Accumulation = 1,
    chunked_loss: ChunkedLoss = False,
    compile: Annotated[
        bool, _flag("--compile", "Also say whether torch.compile pays.", _JOB)
    ] = False,
    column: Annotated[
        list[str] | None,
        _option(
            None,
            "ROLE=NAME: the column with the text, context, target, label, pair, messages, system, "
            "tools, file or language.",
            "by name",
            _JOB,
        ),
    ] = None,
    benchmark: Benchmarks = None,
    against: Annotated[
        str | None,
        _option(
            "REV",
            "Measure the working tree and this git revision in turn. Exits 0 for a pass, 1 "
            "for a regression, and 2 if it could not judge.",
            panel=_AGAINST,
        ),
    ] = None,
    build: Annotated[str | None, _option(*_BUILD, panel=_AGAINST)] = None,
    threshold: Annotated[float | None, _option(*_THRESHOLD, _AGAINST)] = None,
    format: Annotated[
        str | None, _option("table|markdown|json", "The report's format.", "table", _AGAINST)
    ] = None,
    fail_inconclusive: Annotated[
        bool, _flag("--fail-inconclusive", _INCONCLUSIVE, _AGAINST)
    ] = False,
) -> None:
    """Measure this device, say what to train with and what to avoid, and write a page."""
    from hwbench.cli.request import RunRequest
    from hwbench.cli.run_command import execute
    from hwbench.planning.discovery import named_modules
    from hwsuites.convergence.job import Job

    request = RunRequest(
        suite=suite,
        benchmarks=named_modules(benchmark or []),
        select=select or [],
        optimizers=optimizer or [],
        models=model or [],
        workloads=workload or [],
        job=Job.parse(
            "",
            column or [],
            batch=batch,
            length=length,
            steps=steps,
            lr=lr,
            lora=lora,
            lora_targets=lora_targets,
            quantize=quantize,
            checkpointing=checkpointing,
            accumulation=accumulation,
            chunked_loss=chunked_loss,
            compile=compile,
        ),
        device=device,
        ray=ray,
        budget=budget,
        out=out,
        resume=resume,
        dry_run=dry_run,
        details=details,
    )
    if against is not None:
        from hwbench.cli.pair_commands import run_against
        from hwbench.cli.tracking_commands import Judging

        judging = Judging(threshold, format or "table", fail_inconclusive)
        raise typer.Exit(run_against(request, against, build, judging))
    if fail_inconclusive or any(given is not None for given in (build, threshold, format)):
        raise InputError(
            "--build, --threshold, --format and --fail-inconclusive are for a comparison: add "
            "--against REV"
        )
    if execute(request):
        raise typer.Exit(FAILED)


@_command(_MEASURE, "watch --out hwbench-runs train.py --epochs 3", allow_interspersed_args=False)
def watch(
    script: Annotated[str, _argument("Your training script, as it is.")],
    arguments: Annotated[list[str] | None, _argument("Its own arguments.", False)] = None,
    is_module: Annotated[bool, _flag("-m", "SCRIPT is a module, as for `python -m`.")] = False,
    out: Annotated[Path | None, _option("DIR", "Store a run there.", False)] = None,
) -> None:
    """Run a script. If it goes NaN, name the line, the cause and a remedy, and exit with 1."""
    from hwbench.watching import folder_for_the_run
    from hwsuites.watch.script import require, run_script

    require(script, is_module=is_module)
    folder = folder_for_the_run(out)
    # The script gets Python's own streams and warnings.
    sys.stdout, sys.stderr = sys.__stdout__ or sys.stdout, sys.__stderr__ or sys.stderr
    warnings.showwarning = _SHOW_WARNING
    run_script(script, arguments or [], folder, is_module=is_module)


@_command(_MEASURE, "list gemm")
def list_(
    name: Annotated[str | None, _argument("A preset or a benchmark.", False)] = None,
) -> None:
    """List what can be run, or the cases of one preset or the axes of one benchmark."""
    from hwbench.cli.list_command import print_list

    print_list(name)


@_command(_MEASURE, "info")
def info() -> None:
    """Describe the devices and the software that a run would use."""
    with Worker([]) as worker:
        machine = worker.describe_machine()
    for device in machine.devices:
        say(f"{device.spec}: {device.device_class}", "bold")
        cache = device.cache_bytes and size(device.cache_bytes)
        facts = {"id": device.id, "memory": size(device.memory_bytes), "last-level cache": cache}
        for name, value in (facts | device.details).items():
            say(f"  {name}: {'none reported' if value is None else value}")
    say(", ".join(f"{name} {version}" for name, version in machine.packages.items()))


@_command(_READ, "show --select benchmark=optimizer")
def show(
    path: Annotated[Path | None, _argument(_RUN, _USUAL)] = None,
    select: Annotated[
        list[str] | None,
        _option(
            "AXIS=V1,V2",
            "Print the tables of these cases; device=PART_OF_A_NAME picks a device. "
            "Can be repeated.",
        ),
    ] = None,
    details: Details = False,
) -> None:
    """Print the answer from each device's newest results."""
    from hwbench.cli.show_command import show_runs

    show_runs(path or _usual_folder(), select or [], details=details)


@_command(_READ, "advise --details")
def advise(
    paths: Annotated[list[Path] | None, _argument(_RUNS, _USUAL)] = None,
    details: Details = False,
) -> None:
    """Name the fastest way to train that matches fp32. --details judges every recipe."""
    from hwbench.cli.show_command import advise_on

    advise_on(paths or [_usual_folder()], details=details)


Batch = Annotated[int | None, _option("N", "Sequences or images at once, on each card.", "8", _JOB)]
Length = Annotated[
    int | None, _option("N", "Tokens in a sequence.", "512, or the model's most", _JOB)
]
Tokens = Annotated[
    str | None,
    _option("N", "All that the job trains on, such as 50M: gives hours and dollars.", panel=_JOB),
]
Gpus = Annotated[
    int, _option("N", "Shard it by FSDP over this many cards of one node.", panel=_JOB)
]
Recipes = Annotated[
    list[str] | None, _option("NAME", "Only this recipe. Can be repeated.", panel=_JOB)
]
Prices = Annotated[
    list[str] | None,
    _option("NAME=DOLLARS_PER_HOUR", "A device's rent. Can be repeated.", panel=_JOB),
]


@_command(
    _MEASURE, "estimate --model hf://openai-community/gpt2 --lora 16 --tokens 50M --price L4=0.70"
)
def estimate(
    context: typer.Context,
    model: Annotated[
        str, _option("hf://NAME|FOLDER", "The model, or a PEFT adapter. Only configs are read.")
    ],
    runs: Annotated[
        list[Path] | None, _argument("Run files of your own devices, or folders of them.")
    ] = None,
    batch: Batch = None,
    length: Length = None,
    tokens: Tokens = None,
    lora: Lora = None,
    lora_targets: LoraTargets = None,
    quantize: Quantize = None,
    checkpointing: Checkpointing = False,
    accumulation: Accumulation = 1,
    chunked_loss: ChunkedLoss = False,
    gpus: Gpus = 1,
    recipe: Recipes = None,
    price: Prices = None,
    format: Annotated[str, _option("table|json", "The output format.")] = "table",
    details: Annotated[
        bool, _flag("--details", "Print a row for every device and recipe.")
    ] = False,
    out: Annotated[
        Path | None, _option("FILE", "Also write a page, on which prices can be changed.")
    ] = None,
) -> None:
    """Estimate which GPUs a training job fits on, how long it takes and what it costs."""
    from hwbench.cli.estimate_command import Question, print_estimate

    question, page = Question.of(context.params), out and _writable(out, runs or [])
    print_estimate(question, runs or [], format, page, details=details)


@_command(_READ, "export hwbench-runs --out results.csv")
def export(
    path: RunPath,
    format: Annotated[str, _option("csv|json", "The output format.")] = "csv",
    out: Annotated[Path | None, _option("FILE", "The file to write.", "stdout")] = None,
) -> None:
    """Write one row per case."""
    exporter = EXPORTERS[choose(format, EXPORTERS, "format")]
    data = exporter(rows_at([path])).encode(errors="backslashreplace")
    if out is None:
        typer.echo(data, nl=False)
    else:
        write_whole(_writable(out, [path]), data)


@_command(_READ, "plot hwbench-runs --out figures --format pdf")
def plot(
    paths: Annotated[list[Path], _argument(_RUNS)],
    out: Annotated[Path, _option("DIR", "Where the plots go.")],
    format: Annotated[str, _option("png|svg|pdf", "The file format.")] = "png",
    threshold: Annotated[
        float | None,
        _option(
            "PCT",
            "The slowdown that a plot of before and after marks as allowed.",
            "the suite's, or 5",
        ),
    ] = None,
) -> None:
    """Draw the main figures of each device's newest results, for a paper."""
    from hwbench.cli.report import write_plots

    for path in write_plots(paths, out, format, threshold):
        say(f"Plot: {path}")


@_command(_READ, "dashboard hwbench-runs --out page.html")
def dashboard(
    context: typer.Context,
    paths: Annotated[list[Path], _argument(_RUNS)],
    out: Annotated[Path, _option("FILE", "The HTML file to write.")],
    model: Annotated[
        str | None, _option("hf://NAME|FOLDER", "Add this model's job, as `estimate` takes it.")
    ] = None,
    batch: Batch = None,
    length: Length = None,
    tokens: Tokens = None,
    lora: Lora = None,
    lora_targets: LoraTargets = None,
    quantize: Quantize = None,
    checkpointing: Checkpointing = False,
    accumulation: Accumulation = 1,
    chunked_loss: ChunkedLoss = False,
    gpus: Gpus = 1,
    recipe: Recipes = None,
    price: Prices = None,
) -> None:
    """Write one page: which device is faster, what to train with, and what got slower."""
    from hwbench.cli.report import write_dashboard

    question = None
    if model is not None:
        from hwbench.cli.estimate_command import Question

        question = Question.of(context.params)
    else:
        for flag in context.command.params:
            if flag.name not in ("paths", "out") and context.params[str(flag.name)] not in (
                flag.default,
                (),
            ):
                raise InputError(f"{flag.opts[0]} describes a job to estimate: add --model")
    write_dashboard(paths, _writable(out, paths), question)
    say(f"Page: {out.resolve()}")


@_command(_GATE, "compare base new --threshold 3")
def compare(
    base: RunPath,
    new: RunPath,
    threshold: Threshold = None,
    format: ReportFormat = "table",
    fail_inconclusive: Annotated[bool, _flag("--fail-inconclusive", _INCONCLUSIVE)] = False,
) -> None:
    """Judge new results against a base. Exits 0 for a pass, 1 for a regression, 2 if unsure."""
    from hwbench.cli.tracking_commands import Judging, compare_runs

    raise typer.Exit(compare_runs(base, new, Judging(threshold, format, fail_inconclusive)))


@_command(_GATE, "bisect v1.2 main --benchmark bench")
def bisect(
    good: Annotated[str, _argument("A git revision from before the regression.")],
    bad: Annotated[str, _argument("A later one that has it.")],
    suite: Annotated[str | None, _argument(_SUITE, "all of --benchmark")] = None,
    select: Selection = None,
    benchmark: Benchmarks = None,
    build: Annotated[str | None, _option(*_BUILD)] = None,
    threshold: Threshold = None,
    format: ReportFormat = "table",
    device: Annotated[str | None, _option(None, "cpu, cuda or cuda:N.", _A_GPU)] = None,
    budget: Annotated[
        float | None, _option("SECONDS", "The most time for each comparison.")
    ] = None,
    optimizer: Optimizers = None,
    model: Models = None,
    workload: Workloads = None,
) -> None:
    """Name the first commit at which a case got slower, less exact or broken."""
    from hwbench.cli import pair_commands
    from hwbench.cli.request import RunRequest
    from hwbench.cli.tracking_commands import Judging
    from hwbench.planning.discovery import named_modules

    if not (suite or benchmark):
        raise InputError("name what to measure: a preset, a suite file, or --benchmark MODULE")
    request = RunRequest(
        suite=suite,
        benchmarks=named_modules(benchmark or []),
        select=select or [],
        optimizers=optimizer or [],
        models=model or [],
        workloads=workload or [],
        device=device,
        budget=budget,
    )
    if not pair_commands.bisect(request, (good, bad), build, Judging(threshold, format)):
        raise typer.Exit(FAILED)


@_command(_GATE, "track history --format markdown")
def track(
    path: Annotated[Path, _argument("A folder of runs.")],
    threshold: Threshold = None,
    format: ReportFormat = "table",
    acknowledge: Annotated[
        list[str] | None, _option("ID|all", "Accept a regression. Can be repeated.")
    ] = None,
    reason: Annotated[str | None, _option("TEXT", "Why it is accepted.")] = None,
) -> None:
    """Find the changes in a history. Exits 0 for a pass, 1 for a regression, 2 if unsure."""
    from hwbench.cli.tracking_commands import Judging, track_history

    raise typer.Exit(track_history(path, Judging(threshold, format), acknowledge or [], reason))


@_command(_READ, "import out.json --out history")
def import_(
    files: Annotated[
        list[Path] | None, _argument("JSON files of pytest-benchmark, nvbench or Google Benchmark.")
    ] = None,
    *,
    out: Annotated[Path, _option("DIR", "Where the run files go.")],
    date: Annotated[
        str | None,
        _option(
            "WHEN",
            "When the files were measured, as 2026-01-31T14:05Z; or mtime, to trust the "
            "modification times of nvbench's files.",
        ),
    ] = None,
    commit: Annotated[
        str | None, _option("REV", "The commit that the files measured, such as HEAD.")
    ] = None,
    published: Annotated[
        bool, _flag("--published", "Import NVIDIA's GEMM times of ten GPUs, with a page.")
    ] = False,
) -> None:
    """Turn other programs' results, or published ones, into runs to show, compare and track."""
    from hwbench.cli.import_command import import_files

    if not import_files(files or [], out, date=date, commit=commit, published=published):
        raise typer.Exit(BAD_INPUT)


def _usual_folder() -> Path:
    if not DEFAULT_OUT.is_dir():
        raise InputError(
            f"there is no folder {DEFAULT_OUT} here. Measure with `hwbench run`, or name a run "
            "file or a folder of them"
        )
    return DEFAULT_OUT


def _writable(out: Path, inputs: list[Path]) -> Path:
    if out.suffix.lower() == SUFFIX or out.resolve() in map(Path.resolve, inputs):
        raise InputError(f"--out {out} could overwrite a run: choose another name")
    if out.is_dir():
        raise InputError(f"--out {out} is a folder: name a file in it")
    out.parent.mkdir(parents=True, exist_ok=True)
    return out


def main() -> None:
    guard_streams()
    atexit.register(_skip_the_last_collections)
    warnings.showwarning = lambda message, *_, **__: remark(f"warning: {message}", "yellow")
    try:
        app(prog_name="hwbench")
    except InputError as error:
        _exit(str(error), BAD_INPUT)
    except OSError as error:
        _exit(explained(error), BAD_INPUT)
    except WorkerError as error:
        _exit(str(error), FAILED)


def _skip_the_last_collections() -> None:
    """Beside torch they must run: Triton reports what is left, and users' code may need them."""
    if "torch" not in sys.modules:
        gc.freeze()


def _exit(message: str, status: int) -> None:
    remark(f"error: {message}", "red")
    sys.exit(status)
