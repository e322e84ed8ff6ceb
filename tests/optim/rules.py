"""The cases that each row of `hwoptim.rules` brings to the contract tests."""

from typing import NamedTuple

import torch

import hwoptim
from hwoptim.rules import ELEMENTWISE
from hwsuites.rule_settings import STEPPING

# A rule is tested at the benchmark's sensitive settings, and with each of these changes to them.
CHANGES = {
    "adamw": [
        {"amsgrad": True},
        {"mode": "huggingface"},
        {"amsgrad": True, "mode": "huggingface", "correct_bias": False},
    ],
    "adam": [{"amsgrad": True}, {"decoupled_weight_decay": True}, {"weight_decay": 0}],
    "sgd": [{"momentum": 0}, {"nesterov": True, "dampening": 0}, {"weight_decay": 0}],
}


class Subject(NamedTuple):
    name: str
    changes: dict

    @property
    def rule(self):
        return ELEMENTWISE[self.name]

    @property
    def options(self):
        return STEPPING[self.name].sensitive | self.changes

    @property
    def slots(self):
        return self.rule.slot_keys(self.options)

    def ours(self, params, **more):
        return getattr(hwoptim, self.rule.class_name)(params, **self.options | more)

    def torchs(self, params, **more):
        return getattr(torch.optim, self.rule.class_name)(params, **self.options | more)

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.changes.items())])


PLAIN = [Subject(name, {}) for name in ELEMENTWISE]
CHANGED = [Subject(name, changes) for name in ELEMENTWISE for changes in CHANGES.get(name, [])]
IN_TORCH = [s for s in PLAIN + CHANGED if s.rule.in_torch and "mode" not in s.changes]
