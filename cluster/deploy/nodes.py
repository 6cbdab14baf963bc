"""The cluster's hosts as Ray lists them, and running a function on each."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from configs.errors import UserError
from configs.schema.fleet import RAY_ACCELERATOR_TYPES
from serve.ray import gcs
from serve.ray.node import HEAD_RESOURCE, free_resources
from serve.ray.placement import DRAFTERS, ROLE_LABEL

T = TypeVar("T")
ANSWER_TIMEOUT_S = 180

_KINDS = {f"accelerator_type:{ray_name}": name for name, ray_name in RAY_ACCELERATOR_TYPES.items()}


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    gpus: int = 0
    free_gpus: int = 0
    accelerator: str | None = None
    """As a fleet file names it, or else as Ray does."""
    for_drafters: bool = False
    is_head: bool = False
    is_draining: bool = False

    @property
    def is_amd(self) -> bool:
        return self.accelerator in RAY_ACCELERATOR_TYPES or (self.accelerator or "").startswith("AMD")


def live_nodes() -> list[Node]:
    import ray

    free, draining = free_resources(), gcs.draining_node_ids()
    found = []
    for entry in ray.nodes():
        if not entry["Alive"]:
            continue
        node_id, resources = entry["NodeID"], entry["Resources"]
        kinds = [key for key in resources if key.startswith("accelerator_type:")]
        kind = max(kinds, key=_KINDS.__contains__, default=None)  # An MI325X is also given MI300X's.
        node = Node(
            node_id,
            entry["NodeManagerAddress"],
            int(resources.get("GPU", 0)),
            int(free.get(node_id, resources).get("GPU", 0)),
            kind and _KINDS.get(kind, kind.partition(":")[2]),
            entry["Labels"].get(ROLE_LABEL) == DRAFTERS,
            HEAD_RESOURCE in resources,
            node_id in draining,
        )
        found.append(node)
    return sorted(found, key=lambda node: (not node.is_head, node.address))


class Visit:
    """Runs functions on hosts, through an actor on each. Ray's dashboard does not show their arguments."""

    def __init__(self, actors: Mapping[Node, Any]) -> None:
        self._actors = actors

    def start(
        self, function: Callable[..., object], arguments: Mapping[Node, tuple[Any, ...]]
    ) -> dict[Node, Any]:
        return {node: self._actors[node].run.remote(function, *given) for node, given in arguments.items()}

    def ask(self, function: Callable[..., T], arguments: Mapping[Node, tuple[Any, ...]]) -> dict[Node, T]:
        return results(self.start(function, arguments))


def results(calls: Mapping[Node, Any]) -> dict[Node, Any]:
    """Every host's answer. If any host fails, raises the problems of all that did."""
    answers, problems = outcomes(calls)
    if problems:
        raise UserError(*problems)
    return answers


def outcomes(calls: Mapping[Node, Any]) -> tuple[dict[Node, Any], list[str]]:
    """The answers of the hosts that gave one, and the problems of the others."""
    import ray

    if not calls:
        return {}, []
    ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=ANSWER_TIMEOUT_S)
    answers, problems = {}, []
    for node, call in calls.items():
        if call not in ready:
            problems.append(f"{node.address}: no answer in {ANSWER_TIMEOUT_S} s; check the host, or drain it")
            continue
        try:
            answers[node] = ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            texts = cause.problems if isinstance(cause, UserError) else str(cause).strip().splitlines()[-1:]
            problems += [f"{node.address}: {text}" for text in texts]
    return answers, problems


@contextlib.contextmanager
def visiting(nodes: Iterable[Node]) -> Iterator[Visit]:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    class Visitor:  # Defined here, so that it starts even on a host that lacks specfleet, and can say so.
        def run(self, function: Callable[..., object], *arguments: object) -> object:
            return function(*arguments)

    visitor = ray.remote(num_cpus=0, max_concurrency=2, enable_task_events=False)(Visitor)
    actors = {
        node: visitor.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
        ).remote()
        for node in nodes
    }
    try:
        yield Visit(actors)
    finally:
        for actor in actors.values():
            ray.kill(actor)
