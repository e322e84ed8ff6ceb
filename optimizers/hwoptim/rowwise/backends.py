"""Hand an update to the back end that can serve it."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from hwoptim.backends import kernels_for
from hwoptim.plain import rowwise as plain
from hwoptim.rowwise.checks import check_tensors, in_memory, share_memory
from hwoptim.rowwise.update import Prepared, RowUpdate


def prepare(update: RowUpdate) -> Prepared:
    """Check and sort, and change nothing. Call both this and its result under `no_grad`."""
    check_tensors(update)
    update = update._replace(
        grad=_readable(update.grad, update),
        counter=None
        if update.counter is None or not update.weight_decay
        else _readable(update.counter, update),
    )
    kernel = _kernel_for(update)
    if kernel is None:
        return plain.prepare(update)
    prepared: Prepared = kernel.prepare(update)
    return prepared._replace(apply=partial(_apply_and_tell_autograd, prepared, update))


def _readable(tensor: Tensor, update: RowUpdate) -> Tensor:
    """The tensor, or a copy if its rows have gaps or the update would overwrite it."""
    has_gaps = tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    if has_gaps or share_memory(tensor, update.weight) or share_memory(tensor, update.state):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.resolve_neg()


def _kernel_for(update: RowUpdate) -> ModuleType | None:
    weight, state, grad = update.weight, update.state, update.grad
    tensors = [t for t in (weight, state, grad, update.indices, update.counter) if t is not None]
    servable = (
        grad.numel()
        and torch.float64 not in (weight.dtype, grad.dtype)
        and (weight.shape[1] == 1 or weight.stride(1) == 1)
        and all(in_memory(tensor) and not tensor.is_neg() for tensor in tensors)
        # Nothing that records torch's operations sees a write through a raw address.
        and not torch._C._len_torch_dispatch_stack()
    )
    module = kernels_for(weight.device, "rowwise") if servable else None
    return module if module and module.can_run(update) else None


def _apply_and_tell_autograd(prepared: Prepared, update: RowUpdate) -> None:
    torch.autograd.graph.increment_version((update.weight, update.state))
    prepared.apply()
