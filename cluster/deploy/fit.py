"""Whether replicas fit on the hosts, by the rule that will place them. Serve itself would wait for ever."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from autoscale.placement import Spot, choose
from cluster.deploy.nodes import Node
from configs.errors import UserError
from configs.models.memory import GIB


@dataclass(frozen=True)
class Need:
    """What one replica of a model or a pool takes."""

    name: str
    accelerator: str
    gpus: int
    memory: int = 0
    """Counted only on a CPU."""
    is_pool: bool = False

    def may_use(self, node: Node) -> bool:
        """Whether the replica would fit on the host, if that were empty."""
        right_kind = self.accelerator in ("cpu", "gpu", node.accelerator)
        return right_kind and node.gpus >= self.gpus and (self.is_pool or not node.for_drafters)


@dataclass
class Room:
    """What is free on each host, by its id, as replicas come and go."""

    nodes: Sequence[Node]
    gpus: dict[str, int]
    memory: dict[str, int]
    replicas: dict[str, Counter[str]] = field(default_factory=dict)
    """For each model or pool, how many of its replicas each host has."""

    @classmethod
    def of(cls, nodes: Iterable[Node], free_memory: Mapping[str, int]) -> "Room":
        usable = [node for node in nodes if not node.is_draining]
        return cls(usable, {node.id: node.free_gpus for node in usable}, dict(free_memory))

    def keep(self, name: str, node_id: str) -> None:
        if node_id in self.gpus:
            self.replicas.setdefault(name, Counter())[node_id] += 1

    def release(self, node_id: str, gpus: int, memory: int) -> None:
        if node_id in self.gpus:
            self.gpus[node_id] += gpus
            self.memory[node_id] += memory

    def take(self, need: Need) -> Node | None:
        fitting = [
            node
            for node in self.nodes
            if need.may_use(node) and self.gpus[node.id] >= need.gpus and self.memory[node.id] >= need.memory
        ]
        preferred = {node.id: node for node in [node for node in fitting if node.for_drafters] or fitting}
        if not preferred:
            return None
        siblings = self.replicas.get(need.name, Counter())
        everyone = sum(self.replicas.values(), Counter[str]())
        spots = {
            id_: Spot(node.gpus, self.gpus[id_], siblings[id_], everyone[id_])
            for id_, node in preferred.items()
        }
        chosen = choose(spots, need.gpus, len(siblings))
        self.release(chosen, -need.gpus, -need.memory)
        self.keep(need.name, chosen)
        return preferred[chosen]

    def take_all(self, counts: Mapping[Need, int]) -> None:
        """Largest first, as Serve does."""
        problems = []
        for need in sorted(counts, key=lambda need: (-need.gpus, need.accelerator == "gpu")):
            hosts = [self.take(need) for _ in range(counts[need])]
            if lacking := hosts.count(None):
                problems.append(self._shortfall(need, lacking, counts[need]))
        if problems:
            raise UserError(*problems)

    def _shortfall(self, need: Need, lacking: int, count: int) -> str:
        allowed = [node for node in self.nodes if need.is_pool or not node.for_drafters]
        if not allowed:
            return f"{need.name} has no host: each is draining, or is kept for drafters"
        if need.accelerator == "cpu":
            most = max(self.memory[node.id] for node in allowed)
            return (
                f"{lacking} of {need.name}'s {count} new replica(s) fit nowhere: each needs about "
                f"{need.memory / GIB:.1f} GiB of memory, and no host has more than {most / GIB:.1f} GiB "
                "left; lower kv_cache_memory_bytes or the number of replicas"
            )
        kind = "GPU(s)" if need.accelerator == "gpu" else need.accelerator
        alike = [node for node in allowed if node.gpus and need.accelerator in ("gpu", node.accelerator)]
        if not alike:
            present = Counter[str]()
            for node in allowed:
                present[node.accelerator or "GPU(s)"] += node.gpus
            has = ", ".join(f"{number} {name}" for name, number in present.items() if number) or "no GPU"
            return f"{need.name} needs {need.gpus} {kind}, and its hosts have {has}; change `accelerator`"
        if (largest := max(node.gpus for node in alike)) < need.gpus:
            return (
                f"a replica of {need.name} needs {need.gpus} {kind} on one host, and the largest has "
                f"{largest}; lower tensor_parallel"
            )
        left = [self.gpus[node.id] for node in alike]
        return (
            f"{lacking} of {need.name}'s {count} new replica(s) fit nowhere: each needs {need.gpus} {kind} "
            f"on one host, and {sum(left)} are left, at most {max(left)} on one; "
            "add hosts, or run fewer replicas"
        )
