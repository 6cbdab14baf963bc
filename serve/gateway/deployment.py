"""The gateway's Serve deployment.

It runs its own HTTP server, since Serve's proxy would double the CPU cost of a token and use only one core.
"""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import ray
from ray import serve

from configs.schema.fleet import Model
from configs.schema.pool import pool_name
from serve.gateway import access_log
from serve.gateway.auth import Keyring
from serve.gateway.failover.host_memory import HostMemory
from serve.gateway.failover.peers import Peers, Verdicts
from serve.gateway.model_handle import ModelHandle
from serve.gateway.prometheus import PrometheusRoutes
from serve.gateway.routes import Routes
from serve.gateway.server import Server, listen
from serve.protocol.endpoint import GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT, Listener, keys_from_env
from serve.protocol.reports import GatewayReport
from serve.ray.replica_logs import logs_folder
from serve.ray.replica_port import bind_to_node_address
from serve.ray.replicas import Replicas
from serve.state import live_state

KEYS_PERIOD_S = 2.0
LOG_BYTES, OLD_LOGS = 64 << 20, 4
_PUBLIC_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("name", "aliases", "model", "accelerator", "autoscale"), True),
    "speculation": {"drafter", "method", "placement", "k", "max_k"},
}


def live_settings(models: Sequence[Model]) -> dict[str, Any]:
    """A gateway's `user_config`. Ray's dashboard shows it, so it holds no `env` and no `engine`."""
    return {
        "models": [
            {
                "model": each.model_dump(mode="json", include=_PUBLIC_FIELDS),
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
        self._counts: access_log.RequestCounts = Counter()
        self._keyring = Keyring(await live_state.keys.get() or keys_from_env(), self._listener.may_be_open)
        gateways = Replicas(GATEWAY_DEPLOYMENT, GATEWAY_APPLICATION)
        self._peers, self._memory = Peers(gateways, self._id), HostMemory()
        self._models: dict[str, ModelHandle] = {}  # Serve calls `reconfigure` with them next.
        self._routes = Routes(self._models, bool(await live_state.has_started.get()))
        prometheus = PrometheusRoutes(self._models, gateways, ray.util.get_node_ip_address(), self._listener)
        _log_requests_to(logs_folder() / f"requests-{self._id}.jsonl")
        self._server = Server(
            self._routes.app(self._keyring, self._counts, prometheus, listener.allowed_origins), listener
        )
        self._serving: asyncio.Task[None] | None = None
        self._tasks = [
            asyncio.create_task(self._sync_live_state()),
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
        self._start_listening()

    async def report(self) -> GatewayReport:
        dispatchers = {name: handle.dispatcher for name, handle in self._models.items()}
        return GatewayReport(
            self._id,
            dict(self._counts),
            {name: dict(each.failovers) for name, each in dispatchers.items()},
            {name: each.waiting for name, each in dispatchers.items()},
        )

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
            self._keyring.keys = await live_state.keys.last_known() or keys_from_env()
            if not recorded and self._routes.has_started():
                recorded = await live_state.has_started.try_put(True)


def _log_requests_to(path: Path) -> None:
    access_log.logger.addHandler(
        RotatingFileHandler(path, maxBytes=LOG_BYTES, backupCount=OLD_LOGS, delay=True)
    )
    access_log.logger.setLevel(logging.INFO)
    access_log.logger.propagate = False
