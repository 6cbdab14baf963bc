"""`specfleet cluster drain`: emptying one host. Serve starts each replacement before it stops the old one."""

import time
from collections import Counter
from dataclasses import dataclass

from cluster.common.console import err
from cluster.common.waiting import polling
from cluster.deploy import running
from cluster.deploy.fit import Room
from cluster.deploy.nodes import Node, live_nodes
from cluster.launch import records
from configs.errors import UserError
from serve.protocol.endpoint import GATEWAY_APPLICATION
from serve.ray import gcs

POLL_S = 1


@dataclass(frozen=True)
class Drained:
    host: str
    moved: dict[str, int]
    stopped: dict[str, int]
    """Replicas for which there was no room. They start again when there is."""


def drain(address: str, force: bool, timeout_s: float) -> Drained:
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
    records.drained(address).write(True)
    _request(node, deadline_ms=0)
    is_forced = False
    with polling(POLL_S, timeout_s, f"Draining {address}") as pause:
        while left := Counter(name for name, each in running.deployed().items() for _ in each.on(node.id)):
            del left[GATEWAY_APPLICATION]
            if stopped and not is_forced and left <= stopped:  # All that can move has moved.
                _request(node, deadline_ms=int(time.time() * 1000))  # Their streams still finish.
                is_forced = True
            if not pause(", ".join(left)):
                names = ", ".join(left) or "a gateway"
                raise UserError(f"{address} still runs {names} after {timeout_s:.0f} s; it goes on draining")
    return Drained(address, dict(moved), dict(stopped))


def undo(address: str) -> str:
    if not records.drained(address).read():
        raise UserError(f"{address} has not been drained")
    records.drained(address).write(False)
    listed = [host.address for host in records.HOSTS.read() or []]
    if address in listed[1:]:
        return f"{address} joins again within a minute of being empty and reachable."
    return f"Run `ray up` to bring {address} back." if listed else f"Start Ray on {address} again."


def _moves(node: Node, nodes: list[Node]) -> tuple[Counter[str], Counter[str]]:
    others = [each for each in nodes if each != node]
    room = Room.of(others, dict.fromkeys((each.id for each in others), 0))
    engines = [each for each in running.deployed().values() if each.name != GATEWAY_APPLICATION]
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


def _request(node: Node, deadline_ms: int) -> None:
    refusal = gcs.drain_node(node.id, deadline_ms)
    if refusal is not None:
        raise UserError(f"Ray will not drain {node.address}: {refusal}")
