"""A target replica: one vLLM engine, behind a streaming handle method."""

import asyncio
import contextlib
import logging
import os
import random
from collections.abc import AsyncIterator

from prometheus_client import REGISTRY
from ray import serve

from configs.fleet import Model
from serve import live_state
from serve.exchange import answer
from serve.launch import engine_environment, engine_options
from serve.metrics import TrafficMeter, exposition, speculation_families
from serve.pool.choice import better_replica
from serve.pool.deployment import POOL_DEPLOYMENT
from serve.replica_port import bind_to_node_address
from serve.replicas import Replicas
from serve.reports import ReplicaReport, SpeculationState

logger = logging.getLogger("ray.serve")

SYNC_PERIOD_S = 5.0
STATE_WAIT_S = 1.0  # The engine answers between steps. In a long one, its last answer will do.
LATENCY_READINGS = 12
RELINK_PERIOD_S = 2.0


class Target:
    async def __init__(self, model: Model, drafter_name: str | None, pool: str | None = None) -> None:  # type: ignore[misc]
        """`drafter_name` is as the operator wrote it; `model` may name the folder it was fetched to."""
        bind_to_node_address()
        os.environ.update(engine_environment(model))
        from serve.engine.server import Engine  # vLLM reads its environment on import.

        self._model = model
        self._drafter_name = drafter_name
        self._id = serve.get_replica_context().replica_tag
        self._state: SpeculationState | None = None
        self._was_linked = False
        self._syncing = asyncio.Lock()
        self._engine = await Engine.start(engine_options(model))
        self._traffic = TrafficMeter(REGISTRY, LATENCY_READINGS)
        if model.speculation:
            if knowledge := await live_state.learned(model.name).get():
                await self._engine.adopt(knowledge)
            await self.sync()
            self._follower = asyncio.create_task(self._follow())
        if pool:
            self._linker = asyncio.create_task(self._stay_linked(pool))

    async def respond(self, call: bytes) -> AsyncIterator[bytes]:
        async with contextlib.aclosing(answer(self._engine.app, call)) as frames:
            async for frame in frames:
                yield frame

    async def sync(self) -> None:
        """Bring the engine's K in line with the operator's, and take note of its state."""
        if not (speculation := self._model.speculation):
            return
        async with self._syncing:
            k = await live_state.operators_k(self._model.name).get()
            state = await self._engine.steer(speculation.k if k is None else k, speculation.looks_up)
            warned, self._state = self._warnings(), state
        for warning in set(self._warnings()).difference(warned):
            logger.warning(warning)

    async def report(self) -> ReplicaReport:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.sync(), STATE_WAIT_S)
        return ReplicaReport(
            self._id, self._engine.runner, self._traffic.read(), self._state, self._warnings()
        )

    async def metrics(self) -> tuple[str, bytes]:
        state = (await self.report()).speculation
        return self._id, exposition([*REGISTRY.collect(), *(speculation_families(state) if state else ())])

    async def check_health(self) -> None:
        await self._engine.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()

    def _warnings(self) -> list[str]:
        if self._state and self._state.link and self._state.link.problem and self._was_linked:
            return [f"{self._model.name} has lost its pool, and goes on at K=0: {self._state.link.problem}"]
        if not (self._drafter_name and self._state and self._state.drafter_useless):
            return []
        return [
            f"almost no draft from {self._drafter_name} is accepted by {self._model.name}, "
            "so adaptive K turns speculation off; check that the drafter suits this target"
        ]

    async def _follow(self) -> None:
        """Catch a pin that was set while this replica was starting, and share what it has learned."""
        shared = None
        while True:
            await asyncio.sleep(SYNC_PERIOD_S)
            try:
                await self.sync()
                knowledge = await self._engine.knowledge()
                if knowledge.cost and knowledge != shared:
                    await live_state.learned(self._model.name).put(shared := knowledge)
            except Exception:
                logger.exception("could not reach the engine or the cluster's state; trying again")

    async def _stay_linked(self, pool: str) -> None:
        replicas, current, chance = Replicas(POOL_DEPLOYMENT, pool), None, random.Random()
        while True:
            try:
                if self._state and self._state.link and self._state.link.problem:
                    current = None
                if replica := better_replica(current, await replicas.ask_all("report"), chance):
                    await self._engine.link(
                        replica.load.host, replica.load.port, pool, await live_state.link_secret()
                    )
                    current, self._was_linked = replica.replica, True
                    await self.sync()
            except Exception:
                logger.exception("could not link the engine to its pool; trying again")
            await asyncio.sleep(SYNC_PERIOD_S if current else RELINK_PERIOD_S)
