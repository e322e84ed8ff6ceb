"""Read every tensor's address, and notice any change to what a plan was made for.

Users swap `.data`, offload state and replace gradients between steps, so nothing about a tensor
can be assumed to last, and a stale address would corrupt memory. Asking each tensor in Python
costs several times the update of a small one; `cpu.native_survey` asks torch's C interface.
"""

from itertools import chain

import numpy as np
from torch import Tensor

from hwoptim import layout
from hwoptim.rule import GRAD, AddressTable, Rows


def survey(rows: Rows) -> tuple[AddressTable, object]:
    """The address table, and a fingerprint of all but the gradients' addresses, which move."""
    from hwoptim.cpu.native_survey import native_survey

    if ask_natively := native_survey():
        return ask_natively(rows)

    traits = [_traits(tensor) for tensor in chain(*rows)]
    found = [t.data_ptr() if known else 0 for t, known in zip(chain(*rows), traits, strict=True)]
    addresses = np.array(found, np.int64).reshape(len(rows), -1)
    return addresses, (traits, np.delete(addresses, GRAD, axis=0).tobytes())


def _traits(t: Tensor) -> tuple[object, ...]:
    if not layout.has_address(t):
        return ()
    freed = not t.untyped_storage().nbytes()
    return t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj(), freed
