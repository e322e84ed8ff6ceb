"""The code that goes with a statement of the answer."""

from hwbench.device_kinds import DeviceKind
from hwbench.results.statement import Statement
from hwoptim.rules import RULES
from hwsuites.convergence.recipes import MODES, RECIPES, Configuration
from hwsuites.convergence.snippet import Loop, torch_lines, trainer_lines


def code_of(statement: Statement, kind: DeviceKind) -> list[str]:
    if statement.recipe is None:
        return []
    configuration = Configuration.of(statement.recipe)
    known = configuration.recipe in RECIPES and configuration.mode in MODES
    if not (known and configuration.optimizer in RULES):
        return ["# The lines that apply it need a newer hwbench."]
    write = trainer_lines if statement.for_trainer else torch_lines
    return write(configuration, kind, Loop.of(statement.recipe))
