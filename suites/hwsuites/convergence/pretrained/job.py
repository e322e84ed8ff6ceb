"""A fine-tuning job as the command line gives it, and how a worker learns of it by its name."""

import json
import os
from dataclasses import asdict, dataclass, field

from hwbench.errors import UnavailableError
from hwsuites.convergence.own import variable_for


@dataclass(frozen=True)
class Job:
    """A number that is 0 is chosen for the model and the device."""

    model: str
    # A file's path. Without one it trains on the bundled text.
    data: str | None = None
    # By role, the columns that the user has named.
    columns: dict[str, str] = field(default_factory=dict)
    batch: int = 0
    length: int = 0
    steps: int = 0
    lr: float = 0


def announce(name: str, job: Job) -> None:
    """For the workers that start from now on."""
    os.environ[variable_for(name)] = json.dumps(asdict(job))


def announced(name: str) -> Job:
    if not (given := os.environ.get(variable_for(name))):
        raise UnavailableError(f"the job {name} is not known here: give its --model and --workload")
    return Job(**json.loads(given))
