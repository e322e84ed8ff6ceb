"""The scalars of one AdamW step, in the order in which the kernels read them."""

from typing import NamedTuple

from hwoptim.rule import Scalar


class AdamWSettings(NamedTuple):
    found_inf: Scalar
    grad_scale: Scalar
    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Scalar
    maximize: bool
    huggingface: bool
    correct_bias: bool
