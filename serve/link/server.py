"""The pool's end of every link: it authenticates targets, and receives and validates their queries."""

import contextlib
import logging
import math
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from configs.schema.fleet import K_LIMIT
from serve.link import wire
from serve.link.encryption import KeyExchange
from serve.link.wire import LinkError

logger = logging.getLogger(__name__)

HANDSHAKE_TIMEOUT_S = 5.0
SEND_TIMEOUT_S = 0.2  # Short, because a target that is waiting for a reply reads it at once.
MAX_UNAUTHENTICATED = 64
READ_BYTES = 4 << 20


@dataclass(eq=False)
class Peer:
    socket: socket.socket
    connected_at: float
    codec: wire.Codec = field(default_factory=wire.Codec)

    @property
    def is_closed(self) -> bool:
        return self.socket.fileno() < 0


class PoolServer:
    def __init__(self, host: str, pool: str, secret: bytes, drafter: wire.DrafterInfo) -> None:
        self._pool, self._secret, self._drafter = pool, secret, drafter
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = socket.create_server((host, 0), family=family)
        self._socket.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._read_buffer = memoryview(bytearray(READ_BYTES))  # `recv` would allocate one for every query.
        self._unauthenticated: list[Peer] = []  # Oldest first.
        self._disconnected: list[Peer] = []
        self.targets: set[Peer] = set()
        self.port: int = self._socket.getsockname()[1]

    def poll(self, timeout_s: float) -> Iterator[tuple[Peer, wire.DraftQuery | None]]:
        """Yields each query that has arrived, and None for each target that has disconnected."""
        for key, _ in self._selector.select(0 if self._disconnected else timeout_s):
            if key.data is None:
                self._accept()
                continue
            try:
                yield from self._read(key.data)
            except (LinkError, OSError) as error:
                self.refuse(key.data, str(error))
        self._expire_handshakes()
        while self._disconnected:
            yield self._disconnected.pop(), None

    def send(self, peer: Peer, message: wire.Message) -> None:
        try:
            peer.socket.sendall(peer.codec.encode(message))
        except OSError:
            self._drop(peer)

    def refuse(self, peer: Peer, reason: str) -> None:
        logger.warning("A link was refused: %s", reason)
        self.send(peer, wire.Refused(reason))
        self._drop(peer)

    def close(self) -> None:
        for peer in (*self.targets, *self._unauthenticated):
            self._drop(peer)
        self._selector.close()
        self._socket.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._socket.accept()
            connection.settimeout(SEND_TIMEOUT_S)
            wire.set_tcp_options(connection)
            peer = Peer(connection, time.monotonic())
            self._unauthenticated.append(peer)
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: Peer) -> Iterator[tuple[Peer, wire.DraftQuery]]:
        limit = READ_BYTES if peer in self.targets else wire.MAX_HANDSHAKE_BYTES
        size = peer.socket.recv_into(self._read_buffer, limit)
        if not size:
            self._drop(peer)
        peer.codec.feed(self._read_buffer[:size])
        while not peer.is_closed and (message := peer.codec.next_message()) is not None:
            if peer in self.targets:
                yield peer, self._validated(message)
            else:
                self._handshake(peer, message)

    def _handshake(self, peer: Peer, message: wire.Message) -> None:
        """The codec gives a `Hello` only before encryption has started, and a `Confirm` only after."""
        if isinstance(message, wire.Hello):
            exchange = KeyExchange("pool", self._pool, self._secret)
            self.send(peer, wire.Hello(exchange.public_key))
            peer.codec.start_encryption(exchange, message)
            self.send(peer, self._drafter)
        elif isinstance(message, wire.Confirm):
            self._unauthenticated.remove(peer)
            self.targets.add(peer)
        else:
            raise LinkError(f"expected a handshake, found {type(message).__name__}")

    def _expire_handshakes(self) -> None:
        for peer in list(self._unauthenticated):
            is_late = time.monotonic() > peer.connected_at + HANDSHAKE_TIMEOUT_S
            if is_late or len(self._unauthenticated) > MAX_UNAUTHENTICATED:
                self.refuse(peer, "the handshake took too long")

    def _validated(self, query: wire.Message) -> wire.DraftQuery:
        if not isinstance(query, wire.DraftQuery):
            raise LinkError(f"expected DraftQuery, found {type(query).__name__}")
        reach, width = self._drafter.reach, self._drafter.state_bytes
        if not (query.costs.is_valid and math.isfinite(query.wait_s)):
            raise LinkError("the costs or the wait is not valid")
        for job in query.jobs:
            if not (0 <= job.length <= K_LIMIT and job.start >= 0 and min(job.tokens, default=-1) >= 0):
                raise LinkError("a length, a position or a token is out of range")
            if job.start + len(job.tokens) > reach:
                raise LinkError(f"a text is longer than the drafter's context of {reach} tokens")
            if len(job.states) != len(job.tokens) * width:
                raise LinkError(f"hidden states must take {width} bytes a token; use the target's dtype")
        return query

    def _drop(self, peer: Peer) -> None:
        if peer.is_closed:
            return
        self._selector.unregister(peer.socket)
        peer.socket.close()
        if peer in self.targets:
            self.targets.remove(peer)
            self._disconnected.append(peer)
        else:
            self._unauthenticated.remove(peer)
