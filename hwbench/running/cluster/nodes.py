"""Choose the cluster's nodes for a job, and make sure of them before anything is measured."""

import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hwbench.device_kinds import GPU_TYPES, HOST
from hwbench.errors import InputError, describe
from hwbench.running.cluster import inventory
from hwbench.running.events import Event, Notice, Setback
from hwbench.running.headers import Launch
from hwbench.running.jobs import Job
from hwbench.version import __version__
from hwbench.wording import first_few

_INVENTORY_S = 120
_NAMED_PER_PROBLEM = 5


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float
    gpus: int

    def call(self, function: Callable[..., Any], *arguments: object, whole: bool) -> Any:
        """Start a task here, which holds either the whole node or nothing of it."""
        options: dict[str, Any] = {
            "num_cpus": self.cpus if whole else 0,
            "num_gpus": self.gpus if whole else 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False),
            # A second try would measure finished cases again.
            "max_retries": 0,
        }
        return ray.remote(**options)(function).remote(*arguments)


def usable_nodes(spec: str | None) -> list[Node]:
    """A node with no resources, as a head often is, is not meant for work."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    alike = Counter(node["NodeName"] for node in alive)

    def name_of(node: dict[str, Any]) -> str:
        name: str = node["NodeName"]
        return name if alike[name] == 1 else f"{name}/{node['NodeID'][:6]}"

    nodes = [
        Node(
            id=node["NodeID"],
            name=name_of(node),
            cpus=node["Resources"].get("CPU", 0),
            gpus=int(node["Resources"].get("GPU", 0)),
        )
        for node in alive
    ]
    torch_type, _, index = (spec or "").partition(":")
    if torch_type in GPU_TYPES:
        usable = [node for node in nodes if node.gpus > int(index or 0)]
    else:
        usable = [node for node in nodes if node.cpus or (node.gpus and spec != HOST)]
    if not usable:
        raise InputError(
            f"no node of that cluster offers {'a device' if spec in (None, 'all') else spec}. "
            "`ray status` lists what they offer, and `ray start --num-cpus --num-gpus` sets it"
        )
    return sorted(usable, key=lambda node: node.name)


def checked_hosts(
    nodes: list[Node], job: Job, spec: str | None
) -> Generator[Event, None, list[list[Node]]]:
    """The nodes that answered, with those that are one computer together."""
    cloudpickle.register_pickle_by_value(inventory)
    expected = __version__, inventory.source_digest(), job.modules
    asked = {node: node.call(inventory.take_inventory, *expected, whole=False) for node in nodes}
    deadline = time.monotonic() + _INVENTORY_S
    problems: dict[str, list[Node]] = {}
    hosts: dict[str, list[Node]] = {}
    cpus: dict[str, dict[str, Node]] = {}
    for node, answer in asked.items():
        try:
            found = ray.get(answer, timeout=max(1, deadline - time.monotonic()))
        except RayError as error:
            # To a resumed run it only matters if its device is then not found.
            kind = Setback if isinstance(job.work, Launch) else Notice
            yield kind(f"node {node.name} is left out, as it did not answer: {cause_of(error)}")
            continue
        if isinstance(found, str):
            problems.setdefault(found, []).append(node)
            continue
        system, machine = found
        hosts.setdefault(system, []).append(node)
        if spec == HOST or not node.gpus:
            cpus.setdefault(machine, {})[system] = node
    if problems:
        listed = "; ".join(f"{names_of(own)}: {problem}" for problem, own in problems.items())
        raise InputError(
            f"{listed}. Install what this machine has there, in the Python that runs Ray, and "
            "hwbench from the same clone or wheel: pip install PATH"
        )
    for clones in cpus.values():
        if len(clones) > 1:
            raise InputError(
                f"{names_of([*clones.values()])} have the same /etc/machine-id, so their CPUs "
                "would pass for one device. Give each its own, or empty that file"
            )
    return list(hosts.values())


def names_of(nodes: list[Node]) -> str:
    names = first_few([node.name for node in nodes], _NAMED_PER_PROBLEM)
    return f"nodes {names}" if len(nodes) > 1 else f"node {names}"


def cause_of(error: RayError) -> str:
    """In one line: Ray's own messages are pages long, with the remote traceback."""
    cause = getattr(error, "cause", None)
    return describe(cause) if cause else type(error).__name__
