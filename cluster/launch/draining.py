"""`specfleet cluster drain`: emptying one host. Serve starts each replacement before it stops the old one."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from cluster.common.console import err, progress
from cluster.deploy import running
from cluster.deploy.fit import Room
from cluster.deploy.nodes import Node, live_nodes
from cluster.launch import records
from configs.errors import UserError

POLL_S = 1


@dataclass(frozen=True)
class Drained:
    host: str
    moved: dict[str, int]
    stopped: dict[str, int]
    """Replicas for which there was no room. They start again when there is."""


def drain(gcs: Any, address: str, force: bool, timeout_s: float) -> Drained:
    nodes = live_nodes()
    node = next((each for each in nodes if each.address == address), None)
    if node is None:
        raise UserError(f"{address} is not in the cluster, which has {', '.join(n.address for n in nodes)}")
    if len(nodes) == 1:
        raise UserError(f"{address} is the only host; stop the cluster instead")
    moved, stopped = _moves(node, nodes)
    if losses := [_loss(name, count, node) for name, count in stopped.items()]:
        if not force:
            raise UserError(*losses, "nothing was changed; pass --force to drain it all the same")
        for loss in losses:
            err.print(f"warning: {loss}", style="yellow")
    records.drained(address).put(gcs, True)
    _request(gcs, node, deadline_ms=0)
    with progress(f"Draining {address}") as tick:
        began, is_forced = time.monotonic(), False
        while left := Counter(name for name, each in running.deployed().items() for _ in each.on(node.id)):
            del left[running.GATEWAY]
            if stopped and not is_forced and not left - stopped:
                _request(gcs, node, deadline_ms=int(time.time() * 1000))  # Their streams still finish.
                is_forced = True
            if time.monotonic() - began > timeout_s:
                names = ", ".join(left) or "a gateway"
                raise UserError(f"{address} still runs {names} after {timeout_s:.0f} s; it goes on draining")
            tick(", ".join(left))
            time.sleep(POLL_S)
    return Drained(address, dict(moved), dict(stopped))


def undo(gcs: Any, address: str) -> str:
    if not records.drained(address).get(gcs):
        raise UserError(f"{address} has not been drained")
    records.drained(address).put(gcs, False)
    listed = [host.address for host in records.HOSTS.get(gcs) or []]
    if address in listed[1:]:
        return f"{address} joins again within a minute of being empty and reachable."
    return f"Run `ray up` to bring {address} back." if listed else f"Start Ray on {address} again."


def _moves(node: Node, nodes: list[Node]) -> tuple[Counter[str], Counter[str]]:
    others = [each for each in nodes if each != node]
    room = Room.of(others, dict.fromkeys((each.id for each in others), 0))
    engines = [each for each in running.deployed().values() if each.name != running.GATEWAY]
    for each in engines:
        for replica in each.placed:
            room.keep(each.need.name, replica.node_id)
    moved, stopped = Counter[str](), Counter[str]()
    for each in sorted(engines, key=lambda each: -each.need.gpus):
        for _ in each.on(node.id):
            (moved if room.take(each.need) else stopped)[each.name] += 1
    return moved, stopped


def _loss(name: str, count: int, node: Node) -> str:
    each = running.deployed()[name]
    if count < len(each.placed):
        return f"{name} would lose {count} of its {len(each.placed)} replicas, as no other host has room"
    result = "its targets would go on without drafts" if each.need.is_pool else "it would be down"
    return f"{name} runs only on {node.address}, and no other host has room: {result}"


def _request(gcs: Any, node: Node, deadline_ms: int) -> None:
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    accepted, why = gcs.drain_node(
        node.id, DRAIN_NODE_REASON_PREEMPTION, "specfleet cluster drain", deadline_ms
    )
    if not accepted:
        raise UserError(f"Ray will not drain {node.address}: {why}")
