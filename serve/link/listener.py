"""The pool's end of every link: it lets in those who have the secret, and gathers what they ask."""

import contextlib
import hmac
import logging
import math
import secrets
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from configs.schema.fleet import K_LIMIT
from serve.link import wire
from serve.link.wire import LinkError

logger = logging.getLogger(__name__)

GREETING_S = 5.0
SEND_S = 0.2  # A target that is waiting for its answer takes it at once.
MOST_STRANGERS = 64


@dataclass(eq=False)
class Peer:
    socket: socket.socket
    since: float
    parser: wire.Parser = field(default_factory=wire.Parser)
    nonces: bytes = b""


class Listener:
    def __init__(self, host: str, pool: str, secret: bytes, welcome: wire.Welcome) -> None:
        self._pool, self._secret, self._welcome = pool, secret, welcome
        self._server = socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
        self._server.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        self._strangers: list[Peer] = []
        self._gone: list[Peer] = []
        self.targets: set[Peer] = set()
        self.port: int = self._server.getsockname()[1]

    def poll(self, timeout_s: float) -> Iterator[tuple[Peer, wire.Ask | None]]:
        """What has been asked. None stands for a target that has gone."""
        for key, _ in self._selector.select(0 if self._gone else timeout_s):
            if key.data is None:
                self._accept()
                continue
            try:
                yield from self._read(key.data)
            except (LinkError, OSError) as error:
                self.refuse(key.data, str(error))
        strangers = self._strangers
        while strangers and (
            len(strangers) > MOST_STRANGERS or time.monotonic() > strangers[0].since + GREETING_S
        ):
            self.refuse(strangers[0], "the greeting took too long")
        while self._gone:
            yield self._gone.pop(), None

    def send(self, peer: Peer, message: wire.Message) -> None:
        try:
            peer.socket.sendall(wire.encode(message))
        except OSError:
            self._drop(peer)

    def refuse(self, peer: Peer, reason: str) -> None:
        logger.warning("A link was refused: %s", reason)
        self.send(peer, wire.Refused(reason))
        self._drop(peer)

    def close(self) -> None:
        for peer in (*self.targets, *self._strangers):
            self._drop(peer)
        self._selector.close()
        self._server.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._server.accept()
            connection.settimeout(SEND_S)
            wire.tune(connection)
            self._strangers.append(peer := Peer(connection, time.monotonic()))
            self._selector.register(connection, selectors.EVENT_READ, peer)

    def _read(self, peer: Peer) -> Iterator[tuple[Peer, wire.Ask]]:
        data = peer.socket.recv(1 << 22 if peer.parser.trusted else wire.MAX_GREETING_BYTES)
        if not data:
            self._drop(peer)
        peer.parser.feed(data)
        while peer.socket.fileno() >= 0 and (message := peer.parser.take()) is not None:
            if peer.parser.trusted:
                yield peer, self._checked(message)
            else:
                self._greet(peer, message)

    def _greet(self, peer: Peer, message: Any) -> None:
        def proof(role: str) -> bytes:
            return wire.proof(self._secret, role, self._pool, peer.nonces)

        if isinstance(message, wire.Hello) and not peer.nonces:
            peer.nonces = message.nonce + (nonce := secrets.token_bytes(wire.NONCE_BYTES))
            self.send(peer, wire.Challenge(nonce, proof("pool")))
        elif (
            isinstance(message, wire.Proof)
            and peer.nonces
            and hmac.compare_digest(message.proof, proof("target"))
        ):
            peer.parser.trusted = True
            self._strangers.remove(peer)
            self.targets.add(peer)
            self.send(peer, self._welcome)
        else:
            raise LinkError("the link needs the cluster's secret")

    def _checked(self, ask: Any) -> wire.Ask:
        if not isinstance(ask, wire.Ask):
            raise LinkError(f"expected Ask, found {type(ask).__name__}")
        reach, width = self._welcome.reach, self._welcome.state_bytes
        if not (ask.costs.is_valid and math.isfinite(ask.wait_s)):
            raise LinkError("the costs or the wait is not valid")
        for job in ask.jobs:
            if not (0 <= job.length <= K_LIMIT and job.start >= 0 and min(job.tokens, default=-1) >= 0):
                raise LinkError("a length, a position or a token is out of range")
            if job.start + len(job.tokens) > reach:
                raise LinkError(f"a text is longer than the drafter's reach of {reach} tokens")
            if len(job.states) != len(job.tokens) * width:
                raise LinkError(f"hidden states must take {width} bytes a token; use the target's dtype")
        return ask

    def _drop(self, peer: Peer) -> None:
        if peer.socket.fileno() < 0:
            return
        self._selector.unregister(peer.socket)
        peer.socket.close()
        if peer in self.targets:
            self.targets.remove(peer)
            self._gone.append(peer)
        else:
            self._strangers.remove(peer)
