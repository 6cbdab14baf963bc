"""A gateway replica. It listens itself: Serve's proxy would double the cost of a token, on a single core."""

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
from ray.serve._private.logging_utils import get_serve_logs_dir

from configs.schema.fleet import Model
from configs.schema.pool import pool_name
from serve.gateway import GATEWAY_APPLICATION, GATEWAY_DEPLOYMENT, Listener, access_log, environments_keys
from serve.gateway.auth import Keyring
from serve.gateway.host_memory import HostMemory
from serve.gateway.peers import Peers, Standings
from serve.gateway.routes import Routes
from serve.gateway.scrapes import Scrapes
from serve.gateway.server import KEEP_ALIVE_S as KEEP_ALIVE_S
from serve.gateway.server import Server, listen
from serve.gateway.targets import Targets
from serve.protocol.reports import GatewayReport
from serve.ray.replica_port import bind_to_node_address
from serve.ray.replicas import Replicas
from serve.state import live_state

KEYS_PERIOD_S = 2.0
LOG_BYTES, OLD_LOGS = 64 << 20, 4
_SHOWN: dict[str, Any] = {
    **dict.fromkeys(("name", "model", "accelerator", "autoscale"), True),
    "speculation": {"drafter", "method", "placement", "k", "max_k"},
}


def live_settings(models: Sequence[Model]) -> dict[str, Any]:
    """A gateway's `user_config`. Ray's dashboard shows it, so it holds no `env` and no `engine`."""
    return {
        "models": [
            {
                "model": each.model_dump(mode="json", include=_SHOWN),
                "pool": pool_name(each),
                "gpus": each.gpus,
            }
            for each in models
        ]
    }


class Gateway:
    async def __init__(  # type: ignore[misc]
        self, models: Sequence[Model], host: str, port: int, listener: Listener | None = None
    ) -> None:
        bind_to_node_address()
        self._listener = listener or Listener(host, port, allow_anonymous=True)
        self._id = serve.get_replica_context().replica_tag
        self._counts: access_log.Counts = Counter()
        self._keyring = Keyring(
            await live_state.keys.get() or environments_keys(), self._listener.may_be_open
        )
        gateways = Replicas(GATEWAY_DEPLOYMENT, GATEWAY_APPLICATION)
        self._peers, self._memory = Peers(gateways, self._id), HostMemory()
        self._targets = {model.name: Targets(model, self._peers) for model in models}
        self._routes = Routes(self._targets, bool(await live_state.has_started.get()))
        scrapes = Scrapes(self._targets, gateways, ray.util.get_node_ip_address(), self._listener)
        _log_requests_to(Path(get_serve_logs_dir(), f"requests-{self._id}.jsonl"))
        self._server = Server(self._routes.app(self._keyring, self._counts, scrapes), self._listener)
        self._serving: asyncio.Task[None] | None = None
        if models:
            self._open()
        self._tasks = [asyncio.create_task(self._follow()), asyncio.create_task(self._memory.watch())]

    async def reconfigure(self, settings: Mapping[str, Any]) -> None:
        """Models come, go and change while streams run."""
        known = self._targets.copy()
        self._targets.clear()
        for entry in settings["models"]:
            model = Model.model_validate(entry["model"])
            targets = self._targets[model.name] = known.get(model.name) or Targets(model, self._peers)
            targets.update(model, entry["pool"], entry["gpus"])
        self._open()

    async def report(self) -> GatewayReport:
        dispatchers = {name: targets.dispatcher for name, targets in self._targets.items()}
        return GatewayReport(
            self._id,
            dict(self._counts),
            {name: dict(each.failovers) for name, each in dispatchers.items()},
            {name: each.waiting for name, each in dispatchers.items()},
        )

    async def was_short_of_memory(self) -> bool:
        return self._memory.was_short()

    async def quarantine(self, sender: str, standings: Standings) -> None:
        for model in standings.keys() & self._targets.keys() if sender != self._id else ():
            self._targets[model].dispatcher.quarantine.adopt(standings[model])

    async def drain(self) -> None:
        """Take no more requests, and return when those in hand are answered."""
        self._server.should_exit = True
        if self._serving:
            await asyncio.shield(self._serving)

    async def check_health(self) -> None:
        if self._serving and self._serving.done() and not self._server.should_exit:
            raise RuntimeError("the HTTP server has stopped")

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            await self.drain()

    def _open(self) -> None:
        if not self._serving:
            self._serving = asyncio.create_task(self._server.serve([listen(self._listener)]))
            gc.freeze()  # A full collection of all that was imported would stall every stream.

    async def _follow(self) -> None:
        told = False
        while True:
            await asyncio.sleep(KEYS_PERIOD_S)
            self._keyring.keys = await live_state.keys.last_known() or environments_keys()
            if not told and self._routes.has_started():
                told = await live_state.has_started.try_put(True)


def _log_requests_to(path: Path) -> None:
    access_log.logger.addHandler(
        RotatingFileHandler(path, maxBytes=LOG_BYTES, backupCount=OLD_LOGS, delay=True)
    )
    access_log.logger.setLevel(logging.INFO)
    access_log.logger.propagate = False
