"""A gateway's handle on one model. It connects the model's `Dispatcher` to its replicas in Ray Serve."""

import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator, Collection, Container

import msgspec
from opentelemetry.trace import Tracer

from configs.schema.fleet import Model
from configs.schema.pool import pool_name
from serve.gateway.dispatch import Dispatcher
from serve.gateway.failover.blame import HostState
from serve.gateway.failover.peers import Peers
from serve.gateway.failover.quarantine import Verdict
from serve.gateway.relay import pad_under_overload
from serve.pool.deployment import POOL_DEPLOYMENT
from serve.protocol.errors import Refusal
from serve.protocol.frames import Call, Frame
from serve.protocol.reports import PoolReport
from serve.ray.replicas import ASK_TIMEOUT_S, Replicas
from serve.state import live_state

TARGET_DEPLOYMENT = "target"
POOL_TIMEOUT_S = ASK_TIMEOUT_S / 3  # A pool reports without waiting for its engine.


def application_name(model: str) -> str:
    """Serve puts the name in paths and ids, so a name with unusual characters is replaced by a hash."""
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,48}", model):
        return f"model-{model}"
    return f"model-{hashlib.sha256(model.encode()).hexdigest()[:12]}"


class ModelHandle(Replicas):
    def __init__(self, model: Model, peers: Peers) -> None:
        super().__init__(TARGET_DEPLOYMENT, application_name(model.name))
        self.dispatcher = Dispatcher(model.name, self)
        self.tracer: Tracer | None = None
        self._peers = peers
        self._node_of: dict[str, str] = {}  # Includes lost replicas, which Serve no longer lists.
        self._pool: Replicas | None = None
        self.update(model, pool_name(model), model.gpus)

    def update(self, model: Model, pool: str | None, gpus: int) -> None:
        self.model, self.gpus, self.dispatcher.policy = model, gpus, model.autoscale
        current_pool = self._pool.application if self._pool else None
        if pool != current_pool:
            self._pool = Replicas(POOL_DEPLOYMENT, pool) if pool else None

    @property
    def available(self) -> bool:
        """A model that has scaled to zero counts as available, since a request wakes it."""
        return bool(self.dispatcher.tracker.healthy()) or not self.model.min_replicas

    async def pool_reports(self, nodes: Container[str] | None = None) -> list[PoolReport] | None:
        return await self._pool.ask_all("report", POOL_TIMEOUT_S, nodes) if self._pool else None

    @property
    def pool_nodes(self) -> dict[str, str]:
        return self._pool.nodes if self._pool else {}

    def request(self, call: Call) -> AsyncGenerator[Frame, None]:
        return pad_under_overload(self.dispatcher.dispatch(call), lambda: self.dispatcher.overloaded_s)

    # The rest implements `dispatch.ModelReplicas`.

    def listed(self) -> Collection[str]:
        return self.nodes

    def call(self, replica: str, encoded_call: bytes) -> AsyncGenerator[bytes, None]:
        if replica not in self._node_of:
            self._node_of |= self.nodes
        return self.stream(replica, "respond", encoded_call)

    async def wake(self) -> None:
        await live_state.wake(self.application)

    async def host_state(self, replica: str) -> HostState:
        return await self._peers.host_state(self._node_of[replica])

    def share(self, request: bytes, verdict: Verdict) -> None:
        self._peers.share(self.model.name, request, verdict)


async def fetch(handle: ModelHandle, path: str) -> bytes:
    """The body of a GET route of the model's replicas. Raises `Refusal`."""
    async with contextlib.aclosing(handle.request(Call("GET", path, [], b""))) as answer:
        frames = [frame async for frame in answer]
    body = b"".join(frame.body for frame in frames)
    if (status := frames[0].status or 500) != 200:
        raise Refusal(status, msgspec.json.decode(body)["error"]["message"])
    return body
