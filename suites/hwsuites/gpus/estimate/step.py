"""What a trace of a training step finds. It needs no torch."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from hwsuites.gemm.shapes import Shape


class Kernels(Enum):
    """Whose kernels torch picks, which decides what a step keeps for its backward pass."""

    CPU = auto()
    GPU = auto()
    # Before Ampere there is no flash attention.
    OLD_GPU = auto()


class Work(Enum):
    PRODUCT = auto()
    ATTENTION = auto()
    RANDOM = auto()
    # Anything else that reads or writes a tensor.
    STREAM = auto()
    # A view or an allocation, which costs only its call.
    NOTHING = auto()


class Operation(NamedTuple):
    work: Work
    bytes_moved: int = 0
    # The size of the largest tensor that it allocates.
    new_bytes: int = 0
    # Of its result, or for attention of its scores.
    elements: int = 0
    flops: int = 0
    is_narrow: bool = False
    shape: Shape | None = None
    # Whether the rows of its matrices start at multiples of 16 bytes, as tensor cores want.
    is_aligned: bool = True


@dataclass(frozen=True)
class Step:
    parameters: int
    # The most that its tensors take at once, which is what torch.cuda.max_memory_allocated counts.
    peak_bytes: int
    # Those of the forward and backward passes, and how often each runs.
    operations: Counter[Operation]
    # Whether its attention would be slower without flash attention's kernel for grouped heads.
    needs_flash: bool

    @property
    def flops(self) -> int:
        return sum(operation.flops * count for operation, count in self.operations.items())
