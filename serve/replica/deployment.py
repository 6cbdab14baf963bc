"""A target replica: one vLLM engine, behind a streaming handle method."""

import asyncio
import contextlib
import logging
import os
import random
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal

import ray
from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from ray import serve

from autoscale.speculation.trial import Tally
from configs.errors import UserError
from configs.models.snapshots import on_this_host, portable
from configs.schema.fleet import K, Model
from serve.autoscaling.meters import LoadMeter
from serve.engine.options import engine_environment, engine_options, profile_seconds
from serve.learning.learner import Learner
from serve.pool.deployment import POOL_DEPLOYMENT
from serve.protocol.asgi import AsgiRequest, EngineLost
from serve.protocol.errors import Unreachable
from serve.protocol.frames import Call
from serve.protocol.metrics import TrafficMeter, exposition, learning_families, speculation_families
from serve.protocol.reports import ReplicaReport, SpeculationState
from serve.ray.boundary import boundary
from serve.ray.replica_logs import keep_log_open
from serve.ray.replica_port import bind_to_node_address
from serve.ray.replicas import Replicas
from serve.replica.admission import AdmissionControl, admit_and_run
from serve.replica.pool_selector import PoolSelector
from serve.replica.watchdog import watch_engine
from serve.state import live_state, replica_config
from serve.state.crashes import TOO_MANY, Crashes

logger = logging.getLogger("ray.serve")

SYNC_PERIOD_S = 5.0
STATE_WAIT_S = 1.0  # The engine answers between steps. During a long step, use its last answer.
LATENCY_READINGS = 12
LINK_PERIOD_S = 3.0
MEMORY_DONORS, MEMORY_WAIT_S = 2, 30.0
EXIT_DELAY_S = 2.0  # Time for the gateways to learn why their requests were lost.
_GENERATING_PROBE = "/v1/completions", b'{"prompt": [0], "max_tokens": 1, "temperature": 0}'
_POOLING_PROBE = "/pooling", b'{"input": [0]}'


def live_settings(model: Model) -> dict[str, Any]:
    """A target's `user_config`: what may change without a restart."""
    speculation = model.speculation
    steering = {"k": speculation.k, "lookup": speculation.looks_up} if speculation else {}
    return steering | {"max_queue": model.max_queue, "frozen_after_s": model.frozen_after_s}


def _vocabulary_of(model: Model) -> str:
    return repr((portable(model).model, model.engine.get("tokenizer")))


@boundary
class Target:
    async def __init__(self, version: str, drafter_name: str | None, pool: str | None) -> None:  # type: ignore[misc]
        """`drafter_name` is as the operator wrote it; the model may name the folder it was fetched to."""
        bind_to_node_address()
        model = self._model = await asyncio.to_thread(replica_config.load, version)
        self._settings, self._version = live_settings(model), version
        crashes = await live_state.crashes(model.name).get() or Crashes()
        self._drafter_disabled = bool(model.speculation) and crashes.are_too_many(time.time(), version)
        if self._drafter_disabled:
            model, pool = model.model_copy(update={"speculation": None}), None
        model = await asyncio.to_thread(on_this_host, model)
        os.environ.update(engine_environment(model))
        keep_log_open()
        from serve.engine.api.server import Engine  # vLLM reads its environment on import.

        self._model = model
        self._drafter_name = drafter_name
        context = serve.get_replica_context()
        self._id = context.replica_tag
        self._state: SpeculationState | None = None
        self._was_linked = False
        self._alone_per_token_s = 0.0
        self._learner: Learner | None = None
        self._syncing = asyncio.Lock()
        self._learned = live_state.learned(f"{model.name}/{version}")
        remembers = model.speculation and model.speculation.memory
        peers = (
            Replicas(context.deployment, context.app_name) if remembers else None
        )  # It takes a while to fill.
        self._engine = await Engine.start(options := engine_options(model))
        if model.speculation and (budget_s := profile_seconds()):
            await self._engine.calibrate(options, budget_s)
        await self._check_generation()
        self._admission = AdmissionControl(self._engine.batch)
        self._traffic = TrafficMeter(REGISTRY, LATENCY_READINGS)
        self._load = LoadMeter(REGISTRY, self._engine.batch)
        self._tasks = [asyncio.create_task(self._exit_when_engine_dies())]
        if model.speculation:
            if knowledge := await self._learned.last_known():
                await self._engine.adopt(knowledge)
            await self.sync()
            if peers:
                await self._copy_memory(peers)
            self._tasks.append(asyncio.create_task(self._sync_periodically()))
        if model.speculation and model.speculation.learn:
            self._learner = Learner(model, ray.get_runtime_context().gcs_address, self._engine.reload_drafter)
            self._engine.on_answer(self._learner.keep)
            self._tasks.append(asyncio.create_task(self._learn_periodically(self._learner)))
        if pool:
            self._tasks.append(asyncio.create_task(self._keep_pool_linked(pool)))
        for warning in self._warnings():
            logger.warning(warning)

    async def reconfigure(self, settings: Mapping[str, Any]) -> None:
        self._settings, self._admission.max_queue = dict(settings), settings["max_queue"]
        await self.report()

    async def respond(self, call: bytes) -> AsyncIterator[bytes]:
        """The method that gateways call: an encoded `Call` in, encoded `Frame`s out."""
        async with contextlib.aclosing(admit_and_run(self._engine, self._admission, call)) as frames:
            async for frame in frames:
                yield frame

    async def sync(self) -> None:
        """Sends the configured or pinned K to the engine, and reads back its speculation state."""
        if not (speculation := self._model.speculation):
            return
        async with self._syncing:
            pin = await live_state.operators_k(self._model.name).last_known()
            k: K = self._settings["k"] if pin is None else pin
            k = k if k == "adaptive" else min(k, speculation.max_k)
            state = await self._engine.steer(k, self._settings["lookup"], speculation.memory)
            warned, self._state = self._warnings(), state
        for warning in set(self._warnings()).difference(warned):
            logger.warning(warning)

    async def report(self) -> ReplicaReport:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.sync(), STATE_WAIT_S)
        return ReplicaReport(
            self._id,
            self._engine.runner,
            self._traffic.read(),
            self._state,
            self._warnings(),
            ray.util.get_node_ip_address(),
            self._drafter_disabled,
            self._learner.state if self._learner else None,
        )

    async def learn(self, action: Literal["start_round", "roll_back"]) -> str | None:
        """Returns why it could not, if so."""
        if not self._learner:
            return "it has no `learn` under `speculation`"
        try:
            await (self._learner.start_round() if action == "start_round" else self._learner.roll_back())
        except OSError as error:
            return str(error)
        return None

    async def remembered(self, vocabulary: str) -> object:
        """Called by a new replica. An update may have changed what the tokens mean."""
        return await self._engine.remembered() if vocabulary == _vocabulary_of(self._model) else None

    async def metrics(self) -> tuple[str, bytes]:
        state = (await self.report()).speculation
        disabled = GaugeMetricFamily(
            "specfleet_drafter_disabled", "1 if crashes cost it its drafter.", self._drafter_disabled
        )
        ours = [disabled, *(speculation_families(state) if state else ())]
        ours += learning_families(self._learner.state) if self._learner else ()
        return self._id, exposition([*REGISTRY.collect(), *ours])

    async def record_autoscaling_stats(self) -> dict[str, float]:
        admission = self._admission
        if self._state and admission.held:
            with contextlib.suppress(TimeoutError):
                alone_s = await asyncio.wait_for(self._engine.alone_per_token_s(), STATE_WAIT_S)
                self._alone_per_token_s = alone_s or self._alone_per_token_s
        held = admission.held_by_interactive  # Batch keys take what is spare, and ask for no more replicas.
        return self._load.read(time.monotonic(), admission.arrivals, held, self._alone_per_token_s)._asdict()

    async def check_health(self) -> None:
        await self._engine.check_health()

    def __del__(self) -> None:
        for task in getattr(self, "_tasks", ()):
            task.cancel()
        if hasattr(self, "_engine"):
            self._engine.shutdown()

    def _warnings(self) -> list[str]:
        if self._drafter_disabled:
            return [f"{self._model.name} crashed {TOO_MANY} times, so this replica runs without its drafter"]
        if self._state and self._state.link and self._state.link.problem and self._was_linked:
            return [f"{self._model.name} has lost its pool, and goes on at K=0: {self._state.link.problem}"]
        if self._learner and self._learner.problem:
            return [self._learner.problem]
        if not (self._drafter_name and self._state and self._state.drafter_useless):
            return []
        return [
            f"almost no draft from {self._drafter_name} is accepted by {self._model.name}, "
            "so adaptive K turns speculation off; check that the drafter suits this target"
        ]

    async def _copy_memory(self, peers: Replicas) -> None:
        for peer in list(peers.nodes)[:MEMORY_DONORS]:
            with contextlib.suppress(Unreachable):
                if snapshot := await peers.ask(
                    peer, "remembered", MEMORY_WAIT_S, _vocabulary_of(self._model)
                ):
                    return await self._engine.remember(snapshot)

    async def _check_generation(self) -> None:
        """Serve sends a replica no request, and an update goes no further, until this has passed."""
        path, body = _GENERATING_PROBE if self._engine.generates else _POOLING_PROBE
        call = Call("POST", path, [(b"content-type", b"application/json")], body)
        try:
            response = [frame async for frame in AsgiRequest(call).frames(self._engine.app)][-1]
        except EngineLost:
            raise UserError("the engine started, and died on its first request") from None
        if response.status != 200:
            raise UserError(f"the engine started, but does not answer: {response.body.decode():.300}")

    async def _exit_when_engine_dies(self) -> None:
        """Exiting gets the replica replaced sooner than waiting for three failed health checks."""
        logger.error(await watch_engine(self._engine, lambda: self._settings["frozen_after_s"]))
        record = live_state.crashes(self._model.name)
        crashes = await record.last_known() or Crashes()
        await record.try_put(crashes.with_one_at(time.time(), self._version))
        await asyncio.sleep(EXIT_DELAY_S)
        os._exit(1)

    async def _sync_periodically(self) -> None:
        """Picks up a K that was pinned during startup, and publishes what the controller has learned."""
        shared = None
        while True:
            await asyncio.sleep(SYNC_PERIOD_S)
            try:
                await self.sync()
                knowledge = await self._engine.knowledge()
                if knowledge.cost and knowledge != shared and await self._learned.try_put(knowledge):
                    shared = knowledge
            except Exception:
                logger.exception("could not reach the engine; trying again")

    async def _learn_periodically(self, learner: Learner) -> None:
        """A task of its own, so that a disk which hangs holds up nothing else."""
        while True:
            try:
                await self.sync()
                assert self._state
                await learner.tick(Tally(self._state.accepted_tokens[0], self._state.drafted_tokens[0]))
            except Exception:
                logger.exception("learning failed; trying again")
            await asyncio.sleep(SYNC_PERIOD_S)

    async def _keep_pool_linked(self, pool: str) -> None:
        replicas, selector = Replicas(POOL_DEPLOYMENT, pool), PoolSelector(random.Random())
        secret = await live_state.link_secret()
        while True:
            try:
                if self._state and self._state.link and self._state.link.problem:
                    selector.link_failed(time.monotonic())
                if self._admission.held and not replicas.available:
                    await live_state.wake(pool)
                if replica := selector.move(await replicas.ask_all("report"), time.monotonic()):
                    await self._engine.link(replica.load.host, replica.load.port, pool, secret)
                    self._was_linked = True
                    await self.sync()
            except Exception:
                logger.exception("could not link the engine to its pool; trying again")
            await asyncio.sleep(LINK_PERIOD_S)
