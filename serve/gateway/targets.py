"""A model's replicas, as a gateway sees them."""

import hashlib
import re
from collections.abc import AsyncGenerator

from configs.fleet import Model
from configs.pool import pool_name
from serve import live_state
from serve.frames import Call, Frame
from serve.gateway.dispatch import Dispatcher
from serve.pool.deployment import POOL_DEPLOYMENT
from serve.replicas import ASK_TIMEOUT_S, Replicas
from serve.reports import PoolReport

TARGET_DEPLOYMENT = "target"
POOL_TIMEOUT_S = ASK_TIMEOUT_S / 3  # A pool's report waits for no engine.


def application_name(model: str) -> str:
    """Serve puts the name in paths and ids, so odd characters give way to a digest."""
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,48}", model):
        return f"model-{model}"
    return f"model-{hashlib.sha256(model.encode()).hexdigest()[:12]}"


class Targets(Replicas):
    def __init__(self, model: Model) -> None:
        super().__init__(TARGET_DEPLOYMENT, application_name(model.name))
        self.dispatcher = Dispatcher(
            model.name,
            self._running,
            lambda replica, call: self.stream(replica, "respond", call),
            lambda: live_state.knock(self.application),
        )
        self._pool: Replicas | None = None
        self.update(model, pool_name(model), model.gpus)

    def update(self, model: Model, pool: str | None, gpus: int) -> None:
        self.model, self.gpus, self.dispatcher.policy = model, gpus, model.autoscale
        if pool != (self._pool and self._pool.application):
            self._pool = Replicas(POOL_DEPLOYMENT, pool) if pool else None

    @property
    def available(self) -> bool:
        """A model that has scaled to zero is, since a request wakes it."""
        return bool(self.dispatcher.roster.well()) or not self.model.min_replicas

    async def pool_reports(self, node: str = "") -> list[PoolReport] | None:
        return await self._pool.ask_all("report", POOL_TIMEOUT_S, node) if self._pool else None

    def pool_size(self) -> int:
        return len(self._pool.nodes) if self._pool else 0

    def respond(self, call: Call) -> AsyncGenerator[Frame, None]:
        return self.dispatcher.respond(call)
