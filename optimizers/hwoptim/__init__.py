"""Fused drop-ins for `torch.optim`. `__all__` and `hwoptim.dcp` are the whole public interface.

Each is imported when it is first asked for, so the tables here can be read without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Imported now, so that it sees a fork that comes before the first step.
import hwoptim.forks  # noqa: F401
from hwoptim.rules import RULES as _RULES

__all__ = ["SGD", "Adam", "AdamW", "Lion", "Muon", "RowwiseAdagrad", "rowwise_adagrad_"]

_MODULES = {rule.class_name: rule.defined_at.partition(":")[0] for rule in _RULES.values()}
_MODULES["rowwise_adagrad_"] = "hwoptim.rowwise.function"

if TYPE_CHECKING:
    from hwoptim.adam import Adam
    from hwoptim.adamw import AdamW
    from hwoptim.lion import Lion
    from hwoptim.muon.optimizer import Muon
    from hwoptim.rowwise.function import rowwise_adagrad_
    from hwoptim.rowwise.optimizer import RowwiseAdagrad
    from hwoptim.sgd import SGD
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'hwoptim' has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(_MODULES[name]), name)
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
