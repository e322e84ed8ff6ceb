"""Read every tensor's address, and notice any change to what a plan was made for.

Users swap `.data`, offload state and replace gradients between steps, so nothing about a tensor
can be assumed to last, and a stale address would corrupt memory. Asking each tensor in Python
costs several times the update of a small one; `cpu.native_survey` asks torch's library.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from torch import Tensor

from hwoptim import layout
from hwoptim.rule import GRAD, AddressTable, GroupTensors


def survey(group: GroupTensors) -> tuple[AddressTable, object]:
    """The address table, and a fingerprint of all but the gradients' addresses, which move."""
    return fastest_survey()(group) if isinstance(group.state, dict) else portable_survey(group)


@cache
def fastest_survey() -> Callable[[GroupTensors], tuple[AddressTable, object]]:
    from hwoptim.cpu.native_survey import native_survey

    return native_survey() or portable_survey


def portable_survey(group: GroupTensors) -> tuple[AddressTable, object]:
    columns = list(map(group.column, range(len(group.params))))
    found = [[t.data_ptr() if layout.has_address(t) else 0 for t in column] for column in columns]
    addresses = np.array(found, np.int64).reshape(len(columns), 2 + len(group.keys)).T
    traits = [_traits(tensor) for column in columns for tensor in column]
    return addresses, (traits, np.delete(addresses, GRAD, axis=0).tobytes())


def _traits(t: Tensor) -> tuple[object, ...]:
    if not layout.has_address(t):
        return ()
    return (
        t.dtype,
        t.device,
        t.shape,
        t.stride(),
        t.is_neg(),
        t.is_conj(),
        t.untyped_storage().nbytes(),
    )
