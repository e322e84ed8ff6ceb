"""Turn `--workload` into cases of a suite. Only what runs in a worker imports torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hwbench.errors import InputError, UnavailableError, blaming, describe
from hwbench.planning.protocol import REGISTRY
from hwbench.planning.suite_file import Grid, Suite
from hwbench.store.schema import AxisValue, Plan
from hwsuites.convergence.axes import LR_SHARES, rate
from hwsuites.convergence.own import announce_text, is_text_file, named_workload, text_of
from hwsuites.convergence.recipes import is_for_embeddings
from hwsuites.importing import Elsewhere, is_import_name


def with_workloads(suite: Suite, arguments: Sequence[str], elsewhere: Elsewhere) -> Suite:
    """These workloads take the place of the suite's own, in each table that suits them."""
    if not arguments:
        return suite
    training = [grid for grid in suite.grids if grid.benchmark.built_in == "convergence"]
    grids = [grid for grid in suite.grids if grid not in training]
    for argument in arguments:
        with blaming("--workload", argument):
            if not (own := _grids_for(argument, training, elsewhere)):
                raise InputError(f"{suite.name} has no such training. Use the `convergence` preset")
        grids += own
    return replace(suite, grids=grids)


def require_workloads(plan: Plan, elsewhere: Elsewhere) -> None:
    """A run that is resumed without them would store its cases as failed, for good."""
    runs = [case.axes for case in plan.cases if REGISTRY[case.benchmark].built_in == "convergence"]
    for name in dict.fromkeys(str(axes["workload"]) for axes in runs):
        with blaming("that run's workload", name):
            if is_import_name(name):
                elsewhere(partial(try_workload, name))
            elif is_text_file(name):
                try:
                    text_of(name)
                except UnavailableError:
                    raise InputError(
                        "give --resume with all the run's arguments again. With --ray, each node "
                        "needs the file at the same path"
                    ) from None


def _grids_for(argument: str, training: list[Grid], elsewhere: Elsewhere) -> list[Grid]:
    path = Path(argument).expanduser()
    if is_import_name(argument) and not path.is_file():
        usual_lr, sparse = elsewhere(partial(try_workload, argument))
        grids = [
            grid.changed(
                workload=[argument],
                size=["small"],
                optimizer=[optimizer],
                lr=[rate(usual_lr, share, optimizer) for share in LR_SHARES],
            )
            for grid in training
            for optimizer in _optimizers(grid, sparse=sparse)
        ]
    elif path.is_file() and path.suffix != ".py":
        name = announce_text(path)
        grids = [
            grid.changed(workload=[name], optimizer=_optimizers(grid, sparse=False))
            for grid in training
        ]
    else:
        raise InputError(
            f"{'that is no text file' if path.exists() else 'no such file'}. Name a text file, or "
            "a module and its function, as in my_pkg.tasks:make "
            "(choose a built-in workload with --select workload=gru)"
        )
    return [grid for grid in grids if any(grid.points())]


def _optimizers(grid: Grid, *, sparse: bool) -> list[AxisValue]:
    return [name for name in grid.values["optimizer"] if is_for_embeddings(name) == sparse]


def try_workload(name: str) -> tuple[float, bool]:
    """Take one pass on a CPU. Return the workload's rate, and whether its gradients are sparse."""
    import torch

    from hwsuites.convergence.task import Task

    workload = named_workload(name)
    try:
        task = Task(workload, "cpu", seed=0)
        model = task.new_model(torch.float32)
        loss = workload.loss(model, *next(task.batches(torch.float32)))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("loss must return a tensor of one number")
        loss.backward()
        if not (loss + task.held_out_loss(model)).isfinite():
            raise ValueError("the untrained model's loss is not finite in fp32")
    except (Exception, SystemExit) as error:
        raise InputError(
            f"a first step raised {describe(error)}. Make loss(model(), *batch).backward() work"
        ) from None
    sparse = {param.grad.is_sparse for param in model.parameters() if param.grad is not None}
    if len(sparse) != 1:
        raise InputError("its gradients must be all dense or all sparse. Pass sparse=False")
    return float(workload.lr), sparse.pop()
