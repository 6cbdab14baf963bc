"""A target's connection to one pool replica. A thread of its own does whatever could block."""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from serve.pool import wire
from serve.pool.wire import LinkError

SILENCE_S = 10.0  # A pool that takes longer over anything is given up.
MOST_QUEUED = 4


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    pool: str
    secret: bytes = field(repr=False)


class Link:
    def __init__(self, address: Address) -> None:
        self.welcome: wire.Welcome | None = None
        self.problem: str | None = None
        self._address = address
        self._parser = wire.Parser()
        self._outbox: SimpleQueue[tuple[wire.Ask, Future[tuple[wire.Answer, float]]] | None] = SimpleQueue()
        self._awaited: Future[tuple[wire.Answer, float]] | None = None
        threading.Thread(target=self._run, name="pool-link", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return self.welcome is not None and self.problem is None

    @property
    def is_ready(self) -> bool:
        """Not while an answer is overdue. So a frozen pool is waited for once, and nothing piles up."""
        answered = self._awaited is None or self._awaited.done()
        return self.is_open and answered and self._outbox.qsize() < MOST_QUEUED

    def send(self, ask: wire.Ask) -> Future[tuple[wire.Answer, float]]:
        """The future has the answer and the round trip's seconds. If the link breaks, it is cancelled."""
        future: Future[tuple[wire.Answer, float]] = Future()
        self._awaited = future if ask.wait_s else self._awaited
        self._outbox.put((ask, future))
        if self.problem:
            future.cancel()
        return future

    def close(self, problem: str) -> None:
        self.problem = self.problem or problem
        self._outbox.put(None)

    def _run(self) -> None:
        try:
            with socket.create_connection((self._address.host, self._address.port), SILENCE_S) as peer:
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._greet(peer)
                while item := self._outbox.get():
                    (ask, future), began = item, time.perf_counter()
                    peer.sendall(wire.encode(ask))
                    if ask.wait_s:
                        future.set_result((self._receive(peer, wire.Answer), time.perf_counter() - began))
        except (LinkError, OSError) as error:
            self.close(
                f"it has been silent for {SILENCE_S:g} s" if type(error) is TimeoutError else str(error)
            )
        finally:
            self.close("the link failed")
            if self._awaited:
                self._awaited.cancel()

    def _greet(self, peer: socket.socket) -> None:
        address, nonce = self._address, secrets.token_bytes(wire.NONCE_BYTES)
        peer.sendall(wire.encode(wire.Hello(nonce)))
        challenge = self._receive(peer, wire.Challenge)
        nonces = nonce + challenge.nonce
        if not hmac.compare_digest(challenge.proof, wire.proof(address.secret, "pool", address.pool, nonces)):
            raise LinkError("it is another pool, or lacks this cluster's secret")
        peer.sendall(wire.encode(wire.Proof(wire.proof(address.secret, "target", address.pool, nonces))))
        self.welcome = self._receive(peer, wire.Welcome)
        self._parser.trusted = True

    def _receive(self, peer: socket.socket, kind: type) -> Any:
        while (message := self._parser.take()) is None:
            data = b""
            with contextlib.suppress(ConnectionError):
                data = peer.recv(1 << 16)
            if not data:
                raise LinkError("it closed the link")
            self._parser.feed(data)
        if isinstance(message, wire.Refused):
            raise LinkError(f"it refused: {message.reason:.200}")
        if not isinstance(message, kind):
            raise LinkError(f"it sent {type(message).__name__} in place of {kind.__name__}")
        return message
