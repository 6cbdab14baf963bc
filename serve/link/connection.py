"""A target's connection to one pool replica.

The engine's own thread sends and receives, which saves two wake-ups a step, but only until its deadline.
A second thread connects, and finishes whatever is left then.
"""

import contextlib
import hmac
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from serve.link import wire
from serve.link.wire import LinkError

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
        self._socket = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        self._parser = wire.Parser()
        self._thread = ThreadPoolExecutor(1, "pool-link")
        self._chores: list[Future[None]] = []
        self._overdue = self._later(lambda: self._greet(address))

    @property
    def is_open(self) -> bool:
        return self.welcome is not None and self.problem is None

    @property
    def is_ready(self) -> bool:
        """Not while an answer is overdue. So a frozen pool is waited for once, and nothing piles up."""
        self._chores = [chore for chore in self._chores if not chore.done()]
        return self.is_open and self._overdue.done() and len(self._chores) < MOST_QUEUED

    def send(self, ask: wire.Ask) -> wire.Answer | None:
        """It returns within `ask.wait_s`: with None if no answer is wanted, or if none has come."""
        deadline, unsent = time.monotonic() + ask.wait_s, memoryview(wire.encode(ask))
        if not (self._chores and wait(self._chores, ask.wait_s).not_done):
            with self._closing_on_error(), contextlib.suppress(TimeoutError, BlockingIOError):
                while unsent:
                    unsent = unsent[self._until(deadline).send(unsent) :]
                answer: wire.Answer | None = self._receive(wire.Answer, deadline) if ask.wait_s else None
                return answer
        chore = self._later(lambda: self._finish(unsent, answered=ask.wait_s > 0))
        self._overdue = chore if ask.wait_s else self._overdue
        return None

    def notice_a_hang_up(self) -> None:
        """A pool says nothing unasked, so whatever can be read from an idle link is its end."""
        if self.is_ready and not self._chores:
            with self._closing_on_error(), contextlib.suppress(TimeoutError, BlockingIOError):
                self._receive(wire.Refused, 0.0)

    def close(self, problem: str) -> None:
        self.problem = self.problem or problem
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the other thread. Closing is left to `__del__`.

    def __del__(self) -> None:
        self._socket.close()

    def _later(self, work: Callable[[], None]) -> Future[None]:
        def chore() -> None:
            with self._closing_on_error():
                work()

        self._chores.append(self._thread.submit(chore))
        return self._chores[-1]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self.close(f"it has been silent for {SILENCE_S:g} s")
        except ConnectionResetError:
            self.close("it closed the link")
        except (LinkError, OSError) as error:
            self.close(str(error))

    def _greet(self, address: Address) -> None:
        deadline, nonce = time.monotonic() + SILENCE_S, secrets.token_bytes(wire.NONCE_BYTES)
        self._until(deadline).connect((address.host, address.port))
        wire.tune(self._socket)
        self._socket.sendall(wire.encode(wire.Hello(nonce)))
        challenge = self._receive(wire.Challenge, deadline)
        nonces = nonce + challenge.nonce
        if not hmac.compare_digest(challenge.proof, wire.proof(address.secret, "pool", address.pool, nonces)):
            raise LinkError("it is another pool, or lacks this cluster's secret")
        self._socket.sendall(
            wire.encode(wire.Proof(wire.proof(address.secret, "target", address.pool, nonces)))
        )
        self.welcome = self._receive(wire.Welcome, deadline)
        self._parser.trusted = True

    def _finish(self, unsent: memoryview, answered: bool) -> None:
        deadline = time.monotonic() + SILENCE_S
        self._until(deadline).sendall(unsent)
        if answered:
            self._receive(wire.Answer, deadline)  # The text has moved on, so it is of no use.

    def _receive(self, kind: type, deadline: float) -> Any:
        while (message := self._parser.take()) is None:
            if not (data := self._until(deadline).recv(1 << 16)):
                raise LinkError("it closed the link")
            self._parser.feed(data)
        if isinstance(message, wire.Refused):
            raise LinkError(f"it refused: {message.reason:.200}")
        if not isinstance(message, kind):
            raise LinkError(f"it sent {type(message).__name__} out of turn")
        return message

    def _until(self, deadline: float) -> socket.socket:
        """The socket, which blocks until then at most."""
        self._socket.settimeout(max(deadline - time.monotonic(), 0.0))
        return self._socket
