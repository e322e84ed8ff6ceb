"""Row-wise Adagrad on bare tensors, and the choice of a back end for an update."""

from functools import partial
from types import ModuleType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hwoptim.backends import kernels_for
from hwoptim.kernels import mix
from hwoptim.plain import rowwise as plain
from hwoptim.rowwise.update import (
    DEFAULT_PREFETCH,
    Prepared,
    Rounding,
    RowUpdate,
    check_tensors,
    in_memory,
    noise_key,
    non_negative,
    prefetch_distance,
    share_memory,
)

# By the accumulators' storage, how often they were updated.
_CALLS: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()


@torch.compiler.disable
def rowwise_adagrad_(
    weight: Tensor,
    state: Tensor,
    indices: Tensor,
    grad: Tensor,
    *,
    lr: float | Tensor,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    counter: Tensor | None = None,
    counter_halflife: float | None = None,
    prefetch: int = DEFAULT_PREFETCH,
    check_indices: bool = True,
    weight_update: Rounding = None,
    seed: int | None = None,
) -> None:
    """Update the rows that `indices` names, and their accumulators, in place.

    For each i in order, with r = indices[i]:

        f = counter_halflife / counter[r]  if counter[r] > 0, and otherwise 1
        g = grad[i] + weight_decay * f * weight[r]
        state[r] += mean(g * g)
        weight[r] -= lr * g / (sqrt(state[r]) + eps)

    A repeated index is applied once for each time that it occurs, with the same bits at any
    thread count. An index outside the table raises IndexError, and nothing has then changed.

    Args:
        weight: [rows, width]. 16-bit values are computed in fp32, and rounded at each occurrence.
        state: [rows], in fp32; in fp64 for an fp64 table.
        indices: [count], int32 or int64.
        grad: [count, width], in any floating-point dtype. It is only read.
        counter: [rows], how often each row occurs, so that rare rows decay more. Only read.
        counter_halflife: the count at which a row decays by exactly `weight_decay`.
        prefetch: how many indices ahead a CPU starts to fetch rows, or 0 for not at all.
        check_indices: on a GPU, raising that IndexError makes the host wait. With False the kernel
            is only queued, and a bad index is a device-side assertion, as in torch's own indexing.
        weight_update: "stochastic", the default, rounds a 16-bit row at random and without bias.
            "nearest" loses the updates that are too small for it.
        seed: of stochastic rounding. None is the same as 0, so that replicas stay equal.

    Example:
        >>> weight, state = torch.ones(3, 2), torch.zeros(3)
        >>> rowwise_adagrad_(weight, state, torch.tensor([2]), torch.full((1, 2), 4.0), lr=0.25)
        >>> weight[2].tolist(), state.tolist()
        ([0.75, 0.75], [0.0, 0.0, 16.0])

    Source: FBGEMM's row-wise sparse Adagrad, which adds the step and so takes a negative `lr`.
    """
    if indices is None:
        raise TypeError("indices must be a tensor, not None")
    if (counter is None) != (counter_halflife is None):
        raise ValueError("Pass both counter and counter_halflife, or neither")
    update = RowUpdate(
        weight,
        state,
        indices,
        grad,
        lr=non_negative("lr", lr),
        eps=non_negative("eps", eps),
        weight_decay=non_negative("weight_decay", weight_decay),
        prefetch=prefetch_distance(prefetch),
        sums_duplicates=False,
        counter=counter,
        counter_halflife=non_negative("counter_halflife", counter_halflife or 0.0),
        check_indices=bool(check_indices),
        noise_key=noise_key(weight_update, seed),
        turn=_next_turn(state),
    )
    with torch.no_grad():
        prepare(update).apply()


def _next_turn(state: object) -> int:
    if not (isinstance(state, Tensor) and in_memory(state)):
        return 0
    memory = state.untyped_storage()
    calls = _CALLS[memory] = _CALLS.get(memory, 0) + 1
    turn: int = mix(calls)
    return turn


def prepare(update: RowUpdate) -> Prepared:
    """Check and sort, and change nothing. Call both this and its result under `no_grad`."""
    check_tensors(update)
    counter = update.counter
    counter = _readable(counter, update) if counter is not None and update.weight_decay else None
    update = update._replace(grad=_readable(update.grad, update), counter=counter)
    kernel = _kernel_for(update)
    if kernel is None:
        return plain.prepare(update)
    prepared: Prepared = kernel.prepare(update)
    return prepared._replace(apply=partial(_apply_and_tell_autograd, prepared, update))


def _readable(tensor: Tensor, update: RowUpdate) -> Tensor:
    """The tensor, or a copy if its rows have gaps or the update would overwrite it."""
    has_gaps = tensor.shape[-1] > 1 and tensor.stride(-1) != 1
    if has_gaps or share_memory(tensor, update.weight, update.state):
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
