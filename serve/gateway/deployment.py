"""The gateway's Serve deployment.

It runs its own HTTP server, since Serve's proxy would double the CPU cost of a token and use only one core.
"""

import asyncio
import contextlib
import gc
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from opentelemetry.trace import Tracer
from ray import serve
from ray.exceptions import RayError

from configs.errors import UserError
from configs.schema.fleet import Model
from configs.schema.pool import pool_name
from serve.gateway.auth import Keyring
from serve.gateway.failover.host_memory import HostMemory
from serve.gateway.failover.peers import Peers, Verdicts
from serve.gateway.gateways import Gateways
from serve.gateway.host_keys import HostKeys
from serve.gateway.model_handle import ModelHandle
from serve.gateway.operator.logs import write_log_to
from serve.gateway.operator.prometheus import PrometheusRoutes
from serve.gateway.routes import Routes
from serve.gateway.server import Server, listen
from serve.gateway.tracing import ENDPOINT_OPTION, tracer_for
from serve.protocol.endpoint import GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT, Listener
from serve.protocol.errors import Refusal
from serve.protocol.reports import GatewayReport
from serve.ray.replica_logs import logs_folder
from serve.ray.replica_port import bind_to_node_address
from serve.ray.replicas import Replicas
from serve.ray.store import SHORT_WAIT_S, in_thread
from serve.state import live_state, replica_config

KEYS_PERIOD_S = 2.0
LEDGER_PERIOD_S = 10.0
_PUBLIC_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("name", "aliases", "model", "accelerator", "autoscale"), True),
    "speculation": {"drafter", "method", "placement", "k", "max_k"},
}


def live_settings(models: Sequence[Model], versions: Mapping[str, str]) -> dict[str, Any]:
    """A gateway's `user_config`. Ray's dashboard shows it, so it holds no `env`, and of `engine` only names.

    `versions` says where `replica_config` has each model's full settings.
    """
    return {
        "models": [
            {
                "model": each.model_dump(mode="json", include=_PUBLIC_FIELDS)
                | {"engine": {"lora_modules": [{"name": name} for name in each.adapters]}},
                "traced_version": versions.get(each.name) if each.engine.get(ENDPOINT_OPTION) else None,
                "pool": pool_name(each),
                "gpus": each.gpus,
            }
            for each in models
        ]
    }


class Gateway:
    async def __init__(self, listener: Listener) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self._listener = listener
        self._id = serve.get_replica_context().replica_tag
        self._host_keys = HostKeys(listener.keys_file)
        self._keyring = Keyring(
            await live_state.keys.get() or self._host_keys.current(), listener.may_be_open
        )
        gateways = Replicas(GATEWAY_DEPLOYMENT, GATEWAY_APPLICATION)
        self._peers, self._memory = Peers(gateways, self._id, not listener.in_pods), HostMemory()
        self._models: dict[str, ModelHandle] = {}  # Serve calls `reconfigure` with them next.
        self._traced_versions: dict[str, str | None] = {}
        self._tracers: dict[str, Tracer] = {}
        node = ray.util.get_node_ip_address()
        self._gateways, has_started = Gateways(self._id, gateways), bool(await live_state.has_started.get())
        archive = Path(listener.usage_archive) if listener.usage_archive else None
        self._routes = Routes(
            self._models, self._gateways, listener.ledger_path(node), logs_folder(), has_started, archive
        )
        metrics = PrometheusRoutes(self._models, gateways, self._routes.accounts, node, listener).routes()
        write_log_to(logs_folder(), self._id)
        self._server = Server(self._routes.app(self._keyring, metrics, listener.allowed_origins), listener)
        self._serving: asyncio.Task[None] | None = None
        self._tasks = [
            asyncio.create_task(self._sync_live_state()),
            asyncio.create_task(self._keep_routes_up()),
            asyncio.create_task(self._sync_ledger()),
            asyncio.create_task(self._memory.watch()),
        ]

    async def reconfigure(self, settings: Mapping[str, Any]) -> None:
        """Adds, removes and updates models without interrupting streams."""
        known = self._models.copy()
        self._models.clear()
        for entry in settings["models"]:
            model = Model.model_validate(entry["model"])
            handle = known.get(model.name) or ModelHandle(model, self._peers)
            handle.update(model, entry["pool"], entry["gpus"])
            self._models[model.name] = handle
            self._traced_versions[model.name] = entry["traced_version"]
        await self._load_tracers()
        self._start_listening()

    async def report(self) -> GatewayReport:
        dispatchers = {name: handle.dispatcher for name, handle in self._models.items()}
        return GatewayReport(
            self._id,
            dict(self._routes.log.counts),
            {name: dict(each.failovers) for name, each in dispatchers.items()},
            {name: each.waiting for name, each in dispatchers.items()},
        )

    async def answer_gateway(self, method: str, *arguments: object) -> object:
        """Called by another gateway, through `Gateways.call`."""
        return await self._gateways.answer(method, *arguments)

    async def was_short_of_memory(self) -> bool:
        return self._memory.was_short()

    async def adopt_verdicts(self, sender: str, verdicts: Verdicts) -> None:
        """Called by another gateway, through `Peers.share`."""
        if sender == self._id:
            return
        for model in verdicts.keys() & self._models.keys():
            self._models[model].dispatcher.quarantine.adopt(verdicts[model])

    async def drain(self) -> None:
        """Stops accepting requests, and returns when those in flight have finished."""
        self._server.should_exit = True
        if self._serving:
            await asyncio.shield(self._serving)
        if self._listener.usage_archive:
            with contextlib.suppress(Refusal):
                await self._routes.accounts.sync()

    async def check_health(self) -> None:
        if self._serving and self._serving.done() and not self._server.should_exit:
            raise RuntimeError("the HTTP server has stopped")

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            await self.drain()

    def _start_listening(self) -> None:
        if not self._serving:
            self._serving = asyncio.create_task(self._server.serve([listen(self._listener)]))
            gc.freeze()  # A full garbage collection over every imported module would stall all streams.

    async def _sync_live_state(self) -> None:
        """Reloads the keys, and records once that the fleet has started."""
        recorded = False
        while True:
            await asyncio.sleep(KEYS_PERIOD_S)
            self._keyring.keys = await live_state.keys.last_known() or self._host_keys.current()
            if not recorded and self._routes.has_started():
                recorded = await live_state.has_started.try_put(True)
            await self._load_tracers()

    async def _load_tracers(self) -> None:
        """If a model's settings cannot be read yet, its requests go untraced until the next try."""
        for name, handle in list(self._models.items()):
            version = self._traced_versions[name] or ""
            if version and version not in self._tracers:
                with contextlib.suppress(TimeoutError, UserError, RayError):
                    model = await asyncio.wait_for(
                        in_thread(partial(replica_config.load, version)), SHORT_WAIT_S
                    )
                    self._tracers[version] = tracer_for(model)
            handle.tracer = self._tracers.get(version)

    async def _keep_routes_up(self) -> None:
        while True:
            await asyncio.sleep(KEYS_PERIOD_S)
            await self._routes.keep_up()

    async def _sync_ledger(self) -> None:
        """A host's gateways share its ledger, so one of them does it for all."""
        while True:
            await asyncio.sleep(LEDGER_PERIOD_S)
            if self._id in self._gateways.one_on_each_node():
                with contextlib.suppress(Refusal):
                    await self._routes.accounts.sync()
