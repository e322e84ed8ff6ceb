"""Give other random numbers to an optimizer that is built anew for weights that have moved.

Its steps count from 1 again. With the same numbers at each round of, say, federated training, a
weight would always be rounded the same way: most would stand still, and some run away.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hwoptim import layout, shards
from hwoptim.callers import frames_in

# In such an optimizer's groups, and so in its checkpoints.
KEY = "seed_from_weights"
# By parameter, the sum of its bits as the first optimizer found them.
_FIRST_SUMS = WeakIdKeyDictionary()


def note_start(group: dict[str, Any]) -> None:
    """Before a group's first step. The seed follows from the weights, so replicas get the same."""
    param = max(group["params"], key=torch.numel, default=None)
    own = shards.local_of(param)
    # torch.distributed takes a step only to make the state exist, and then asks for every key.
    if own is None or any(frames_in("torch.distributed.checkpoint.state_dict")):
        return
    if layout.has_address(own) and own.itemsize == 2 and not torch._C._len_torch_dispatch_stack():
        total = own.detach().view(torch.int16).sum(dtype=torch.int16)
        first = _FIRST_SUMS.setdefault(param, total)
        if first is not total and (seed := int(total) - int(first)):
            group[KEY] = seed
