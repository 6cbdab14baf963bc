"""What a gateway asks of the other gateways, and tells them. Every host has at least one."""

import asyncio
from collections import defaultdict

from serve.gateway.quarantine import Standing
from serve.gateway.suspicion import HostState
from serve.ray.replicas import Replicas

Standings = dict[str, dict[bytes, Standing]]
"""By model, and by a request's fingerprint."""


class Peers:
    """A lost replica loses hundreds of requests at once, and they share these calls."""

    def __init__(self, gateways: Replicas, own_id: str) -> None:
        self._gateways, self._id = gateways, own_id
        self._asking: dict[str, asyncio.Task[list[bool]]] = {}
        self._unshared: Standings = defaultdict(dict)
        self._sharing: set[asyncio.Task[None]] = set()

    async def host_state(self, node: str) -> HostState:
        if node not in self._asking:
            self._asking[node] = asyncio.create_task(self._gateways.ask_all("was_short_of_memory", node=node))
            self._asking[node].add_done_callback(lambda _: self._asking.pop(node))
        if not (answers := await asyncio.shield(self._asking[node])):
            return "gone"
        return "short of memory" if any(answers) else "well"

    def share(self, model: str, request: bytes, standing: Standing) -> None:
        if not self._unshared:
            self._sharing.add(task := asyncio.create_task(self._send()))
            task.add_done_callback(self._sharing.discard)
        self._unshared[model][request] = standing

    async def _send(self) -> None:
        standings, self._unshared = dict(self._unshared), defaultdict(dict)
        await self._gateways.ask_all("quarantine", arguments=(self._id, standings))
