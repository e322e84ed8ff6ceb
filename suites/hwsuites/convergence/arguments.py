"""Turn `--workload` into cases of a suite. Only what runs in a worker imports torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hwbench.errors import InputError, UnavailableError, blaming, describe
from hwbench.planning.protocol import REGISTRY
from hwbench.planning.suite_file import Grid, Suite
from hwbench.store.privacy import FINGERPRINT_MARK
from hwbench.store.schema import AxisValue, Plan, Settings
from hwsuites.convergence.axes import LR_SHARES, rate
from hwsuites.convergence.costs import WorkloadSize
from hwsuites.convergence.own import announce_text, is_fine_tuning, named_workload, text_of
from hwsuites.convergence.recipes import is_for_embeddings
from hwsuites.importing import Elsewhere, is_import_name

_TRAINING = ("convergence", "screening")


def with_workloads(suite: Suite, arguments: Sequence[str], elsewhere: Elsewhere) -> Suite:
    """These workloads take the place of the suite's own, in each table that suits them."""
    if not arguments:
        return suite
    training = [grid for grid in suite.grids if grid.benchmark.built_in in _TRAINING]
    grids, workload_sizes = (
        [grid for grid in suite.grids if grid not in training],
        dict(suite.workloads),
    )
    for argument in arguments:
        with blaming("--workload", argument):
            own, dimensions = _grids_for(argument, training, elsewhere)
            if not own:
                raise InputError(f"{suite.name} has no such training. Use the `convergence` preset")
        grids += own
        if dimensions:
            limit = max(Settings().max_call_s, suite.settings.max_call_s) * suite.is_preset
            workload_sizes[argument] = dimensions._replace(max_call_s=limit)._asdict()
    return replace(suite, grids=grids, workloads=workload_sizes)


def require_workloads(plan: Plan, elsewhere: Elsewhere) -> None:
    """A run that is resumed without them would store its cases as failed, for good."""
    for name in _workloads_in(plan):
        with blaming("that run's workload", name):
            if is_import_name(name):
                elsewhere(partial(try_workload, name))
            elif FINGERPRINT_MARK in name and not elsewhere(partial(_is_here, name)):
                raise InputError(
                    "give --resume with all the run's arguments again. With --ray, each node "
                    "needs the file at the same path"
                )


def files_of(plan: Plan) -> set[str]:
    """Its workloads that come from a file or a checkpoint, whose place no run file holds."""
    return {name for name in _workloads_in(plan) if FINGERPRINT_MARK in name}


def _workloads_in(plan: Plan) -> list[str]:
    runs = [case.axes for case in plan.cases if REGISTRY[case.benchmark].built_in in _TRAINING]
    return list(dict.fromkeys(str(axes["workload"]) for axes in runs))


def _is_here(name: str) -> bool:
    from hwsuites.convergence.pretrained.fine_tuning import workload_named

    try:
        (workload_named if is_fine_tuning(name) else text_of)(name)
    except UnavailableError:
        return False
    return True


def _grids_for(
    argument: str, training: list[Grid], elsewhere: Elsewhere
) -> tuple[list[Grid], WorkloadSize | None]:
    path, dimensions = Path(argument).expanduser(), None
    if is_import_name(argument) and not path.is_file():
        usual_lr, sparse, dimensions = elsewhere(partial(try_workload, argument))
        grids = [
            grid.changed(
                workload=[argument],
                size=["small"],
                optimizer=[optimizer],
                lr=[rate(usual_lr, share, optimizer) for share in _shares(grid)],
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
    return [grid for grid in grids if any(grid.points())], dimensions


def _shares(grid: Grid) -> list[str]:
    """A step is as fast at any rate."""
    return ["usual"] if grid.benchmark.built_in == "screening" else list(LR_SHARES)


def _optimizers(grid: Grid, *, sparse: bool) -> list[AxisValue]:
    return [name for name in grid.values["optimizer"] if is_for_embeddings(name) == sparse]


def try_workload(name: str) -> tuple[float, bool, WorkloadSize]:
    """Take one pass on a CPU. Return its rate, whether its gradients are sparse, and its size."""
    import torch

    from hwsuites.convergence.task import Task

    workload = named_workload(name)
    # By address, because many saved tensors are views of one block.
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    try:
        task = Task(workload, "cpu", seed=0)
        model = task.new_model(torch.float32)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = workload.loss(model, *next(task.batches(torch.float32)))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("loss must return a tensor of one number")
        loss.backward()
        if not (loss + task.held_out_loss(model)).isfinite():
            raise ValueError("the untrained model's loss is not finite in fp32")
    except (Exception, SystemExit) as error:
        raise InputError(
            f"a first step raised {describe(error)}. Make loss(model(), *batch).backward() work, "
            "or loss(model(), batch) for a dict"
        ) from None
    sparse = {param.grad.is_sparse for param in model.parameters() if param.grad is not None}
    if len(sparse) != 1:
        raise InputError("its gradients must be all dense or all sparse. Pass sparse=False")
    if True in sparse and workload.max_grad_norm:
        raise InputError("torch cannot clip sparse gradients. Leave out max_grad_norm")
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    dimensions = WorkloadSize(task.weight_count, sum(saved.values()), workload.steps)
    return float(workload.lr), sparse.pop(), dimensions
