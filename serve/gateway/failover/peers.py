"""Calls between gateways: asking about a host, and sharing quarantine verdicts."""

import asyncio
from collections import defaultdict

from serve.gateway.failover.blame import HostState
from serve.gateway.failover.quarantine import Verdict
from serve.ray.replicas import Replicas

Verdicts = dict[str, dict[bytes, Verdict]]
"""By model, and by a request's fingerprint."""


class Peers:
    """Batches its calls, since one lost replica fails hundreds of requests at once."""

    def __init__(self, gateways: Replicas, own_id: str, is_on_every_host: bool) -> None:
        self._gateways, self._id, self._is_on_every_host = gateways, own_id, is_on_every_host
        self._asking: dict[str, asyncio.Task[list[bool]]] = {}
        self._unshared: Verdicts = defaultdict(dict)
        self._sharing: set[asyncio.Task[None]] = set()

    async def host_state(self, node: str) -> HostState:
        if not self._is_on_every_host:
            return "healthy"  # Nobody there can tell, and "gone" would clear a request that kills replicas.
        if node not in self._asking:
            asking = self._gateways.ask_all("was_short_of_memory", nodes=[node])
            self._asking[node] = asyncio.create_task(asking)
            self._asking[node].add_done_callback(lambda _: self._asking.pop(node))
        if not (answers := await asyncio.shield(self._asking[node])):
            return "gone"
        return "short of memory" if any(answers) else "healthy"

    def share(self, model: str, fingerprint: bytes, verdict: Verdict) -> None:
        if not self._unshared:
            task = asyncio.create_task(self._send())
            self._sharing.add(task)
            task.add_done_callback(self._sharing.discard)
        self._unshared[model][fingerprint] = verdict

    async def _send(self) -> None:
        verdicts, self._unshared = dict(self._unshared), defaultdict(dict)
        await self._gateways.ask_all("adopt_verdicts", arguments=(self._id, verdicts))
