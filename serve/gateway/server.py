"""The HTTP server. A client that is slow or has vanished loses its connection."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serve.protocol.endpoint import Listener

KEEP_ALIVE_S = 90  # Longer than load balancers keep an idle connection, so that they close it first.
UNREAD_S = 60
MAX_HEADER_BYTES = 256 << 10


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: Listener) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            timeout_keep_alive=KEEP_ALIVE_S,
            ssl_certfile=listener.tls_cert,
            ssl_keyfile=listener.tls_key,
        )
        config.load()  # A certificate that cannot be read fails the start.
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are Ray's to handle.


def listen(listener: Listener) -> socket.socket:
    """A node's gateways share the port, and the kernel spreads connections among them."""
    family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
    opened = socket.create_server((listener.host, listener.port), family=family, reuse_port=True)
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_USER_TIMEOUT, UNREAD_S * 1000),
        (socket.TCP_KEEPIDLE, UNREAD_S // 2),
        (socket.TCP_KEEPINTVL, UNREAD_S // 6),
    ):
        opened.setsockopt(socket.IPPROTO_TCP, option, value)
    return opened


class _Connection(HttpToolsProtocol):
    """Adds a timeout and a size limit for a request's headers. uvicorn has neither."""

    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(KEEP_ALIVE_S, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        before = self.cycle
        super().data_received(data)
        in_headers = self.cycle is before and not (before and before.more_body)
        self._header_bytes = self._header_bytes + len(data) if in_headers else 0
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {MAX_HEADER_BYTES >> 10} KiB.")

    def on_message_complete(self) -> None:
        self._header_bytes = -MAX_HEADER_BYTES  # Do not count the read that ends a body as headers.
        super().on_message_complete()

    def _close_if_idle(self, last_finished: object) -> None:
        """Closes the connection if it was idle at the last check and no request has begun since."""
        finished = self.cycle if self.cycle and self.cycle.response_complete else None
        if self.cycle is last_finished:
            self.transport.close()
        else:
            self._idle_timer = self.loop.call_later(KEEP_ALIVE_S, self._close_if_idle, finished)
