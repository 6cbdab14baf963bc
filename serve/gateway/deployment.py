"""A gateway replica. It listens itself: Serve's proxy would double the cost of a token, on a single core."""

import asyncio
import contextlib
import gc
import os
import socket
from collections.abc import Iterator, Sequence

import uvicorn

from configs.fleet import Model
from serve.gateway import API_KEY_VARIABLE
from serve.gateway.routes import build_app
from serve.gateway.targets import Targets
from serve.replica_port import bind_to_node_address

KEEP_ALIVE_S = 90  # Longer than load balancers keep an idle connection, so that they close it first.


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are Ray's to handle.


class Gateway:
    async def __init__(self, models: Sequence[Model], host: str, port: int) -> None:  # type: ignore[misc]
        bind_to_node_address()
        app = build_app([Targets(model) for model in models], os.environ.get(API_KEY_VARIABLE, "").strip())
        config = uvicorn.Config(
            app, lifespan="off", ws="none", access_log=False, log_config=None, timeout_keep_alive=KEEP_ALIVE_S
        )
        # A node's gateways share the port, and the kernel deals connections out among them.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, reuse_port=True)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        gc.freeze()  # A full collection of all that was imported would stall every stream.

    async def check_health(self) -> None:
        if self._serving.done():
            raise RuntimeError("the HTTP server has stopped")

    async def __del__(self) -> None:
        if hasattr(self, "_serving"):
            self._server.should_exit = True
            await self._serving
