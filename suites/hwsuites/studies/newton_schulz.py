"""Form Muon's products, and nothing else, in a given precision and mode."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from hwbench.accelerators import accelerator_of
from hwbench.planning.protocol import Case, Timed, Untimed
from hwbench.running.switches import current_switches, switched_to
from hwbench.store.schema import Axes, Provenance
from hwoptim.muon.newton_schulz import Iteration
from hwoptim.reference import orthogonalised
from hwsuites.convergence import history
from hwsuites.convergence.cases import task_of
from hwsuites.convergence.history import train
from hwsuites.convergence.recipes import USUAL_EPS, Configuration
from hwsuites.convergence.task import Task, digest_of, load_workload
from hwsuites.convergence.trainer import Trainer
from hwsuites.convergence.workloads.text import LanguageModel, next_byte
from hwsuites.floats import DTYPES
from hwsuites.gemm.emulation import emulate
from hwsuites.optimizer.step import products_seconds

# Far more than any of the arithmetic here gives. Beyond it, the result is another matrix.
_MOST_ERROR = 0.7
# Tokens for each row of the gradient, so that it has full rank.
_TOKENS_PER_ROW = 4


def _is_emulated(case: Case) -> bool:
    return "gpu" in case.axes


def set_switches(case: Case) -> None:
    accelerator = accelerator_of(case.device)
    mode = "strict" if _is_emulated(case) else case["mode"]
    if mode != "strict" and accelerator.is_host:
        raise NotImplementedError("a CPU has no such mode: choose a `gpu` to emulate")
    lacking = {"bf16": not accelerator.has_bf16, "tf32": not accelerator.has_tf32}
    if not _is_emulated(case) and lacking.get("tf32" if mode == "tf32" else case["dtype"]):
        raise NotImplementedError("this GPU has no such format")
    accelerator.set_gemm_mode(mode, batched_16_bit=case["dtype"] != "fp32")
    if _is_emulated(case):
        # The iteration chooses its products by these switches.
        matmul = torch.backends.cuda.matmul
        matmul.allow_fp16_accumulation = case["mode"] == "16-bit-accumulation"
        matmul.allow_bf16_reduced_precision_reduction = case["mode"] == "reduced"


def _arithmetic(case: Case) -> AbstractContextManager[object]:
    return emulate(case["mode"], gpu=case["gpu"]) if _is_emulated(case) else nullcontext()


def _iteration(case: Case) -> Iteration:
    shape = case["width"], 4 * case["width"]
    device = torch.device("cuda" if _is_emulated(case) else case.device)
    return Iteration(shape, device, DTYPES[case["dtype"]])


def predicted_seconds(case: Case) -> float:
    if _is_emulated(case):
        return 0.0
    return products_seconds(case["dtype"], _iteration(case).flops, case.device)


def _gradient(width: int, device: str) -> tuple[Tensor, Tensor, str]:
    """Make a real gradient of a block's last matrix, its exact result, and the text's digest.

    Its singular values span many powers of ten, where those of random numbers are all alike.
    """
    (windows,) = load_workload("transformer", "small").train
    length = windows.shape[1] - 1
    windows = windows[: _TOKENS_PER_ROW * width // length]
    torch.manual_seed(0)
    model = LanguageModel(width, 1, length).to(device)
    last = [param for param in model.blocks.parameters() if param.ndim == 2][-1]
    (gradient,) = torch.autograd.grad(next_byte(model, windows.to(device)), last)
    return gradient, orthogonalised(gradient.cpu()), digest_of([windows])


def _sizes(update: Tensor) -> dict[str, float]:
    values = torch.linalg.svdvals(update)
    distance = (values - 1).square().mean().sqrt()
    return {"orthogonality_error": float(distance), "largest_singular_value": float(values[0])}


def one_matrix(case: Case) -> Timed | Untimed:
    gradient, exact, digest = case.shared("gradient", lambda: _gradient(case["width"], case.device))
    set_switches(case)
    iteration = _iteration(case)

    def run() -> Tensor:
        return iteration.orthogonalise(gradient[None].clone())

    def check() -> dict[str, float]:
        with _arithmetic(case):
            found = run()[0].cpu().double()
        error = float((found - exact).norm() / exact.norm())
        assert error < _MOST_ERROR, f"the result is {error:.1e} from float64's"
        in_float64 = case.shared("sizes", partial(_sizes, exact))["orthogonality_error"]
        return {"rel_error": error, "exact_orthogonality_error": in_float64} | _sizes(found)

    details: Axes = {"data_digest": digest}
    if _is_emulated(case):
        return Untimed(check=check, details=details, provenance="emulated")
    # Each precision has its own count of operations, so the speed-up must compare times, not rates.
    return Timed(run=run, check=check, details=details)


class _Trainer(Trainer):
    """The model's own products stay in strict fp32."""

    def __init__(self, case: Case, task: Task, *, exact: bool) -> None:
        lr, seed = case["lr"], case["seed"]
        super().__init__(
            task, Configuration("muon", "hwoptim", "fp32", "strict", USUAL_EPS, lr, seed)
        )
        self._case, self._exact = case, exact
        for group in self.optimizer.param_groups:
            group["ns_dtype"] = DTYPES["fp64" if exact else case["dtype"]]

    def update(self) -> None:
        if self._exact:
            super().update()
            return
        with switched_to(current_switches()), _arithmetic(self._case):
            set_switches(self._case)
            super().update()


def training(case: Case) -> Untimed:
    set_switches(case)
    task = task_of(case)
    details: Axes = {"data_digest": task.digest}

    def check() -> dict[str, float]:
        exact = case.shared("exact", lambda: train(_Trainer(case, task, exact=True)))
        run = train(_Trainer(case, task, exact=False))
        details["outcome"] = history.outcome_of(run, exact)
        return {
            "final_loss": run.final_loss,
            "loss_excess_pct": history.excess_pct(run, exact),
            "margin_pct": history.margin_pct(exact),
        }

    provenance: Provenance = "emulated" if _is_emulated(case) else "measured"
    return Untimed(check=check, details=details, provenance=provenance)
