"""A target's connection to one pool replica.

The engine's own thread sends and receives, which saves two thread wake-ups a step, but only until its
deadline. A background thread connects, and finishes whatever is left at the deadline.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import TypeVar

from serve.link import wire
from serve.link.encryption import KeyExchange
from serve.link.wire import LinkError

TIMEOUT_S = 10.0  # The link is closed if a background task takes longer.
MAX_PENDING_TASKS = 4

Expected = TypeVar("Expected", bound=wire.Message)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    pool: str
    secret: bytes = field(repr=False)


class Link:
    def __init__(self, address: Address) -> None:
        self.drafter: wire.DrafterInfo | None = None
        self.problem: str | None = None
        """Why the link was closed."""
        self._socket = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
        self._codec = wire.Codec()
        self._thread = ThreadPoolExecutor(1, "pool-link")
        self._pending: list[Future[None]] = []
        self._awaited_reply = self._in_background(lambda: self._handshake(address))

    @property
    def is_open(self) -> bool:
        return self.drafter is not None and self.problem is None

    @property
    def is_ready(self) -> bool:
        """False while a reply is overdue, so a frozen pool is waited for once and no queries pile up."""
        self._pending = [task for task in self._pending if not task.done()]
        return self.is_open and self._awaited_reply.done() and len(self._pending) < MAX_PENDING_TASKS

    def send(self, query: wire.DraftQuery) -> wire.DraftReply | None:
        """Returns within `query.wait_s`, with None if no reply is wanted or none has come."""
        if not self.is_open:
            return None
        deadline, wants_reply = time.monotonic() + query.wait_s, query.wait_s > 0
        unsent = memoryview(self._codec.encode(query))
        if self._wait_for_pending(deadline):
            with self._closing_on_error(), contextlib.suppress(TimeoutError, BlockingIOError):
                while unsent:
                    unsent = unsent[self._until(deadline).send(unsent) :]
                return self._receive(wire.DraftReply, deadline) if wants_reply else None
        task = self._in_background(lambda: self._finish(unsent, wants_reply))
        if wants_reply:
            self._awaited_reply = task
        return None

    def check_for_disconnect(self) -> None:
        """A pool sends only replies, so anything readable on an idle link means that the pool closed it."""
        if self.is_ready and not self._pending:
            with self._closing_on_error(), contextlib.suppress(TimeoutError, BlockingIOError):
                self._receive(wire.Refused, 0.0)

    def close(self, problem: str) -> None:
        self.problem = self.problem or problem
        # This wakes the background thread. It may still be using the socket, so only `__del__` closes that.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()

    def _in_background(self, work: Callable[[], None]) -> Future[None]:
        def task() -> None:
            with self._closing_on_error():
                work()

        self._pending.append(self._thread.submit(task))
        return self._pending[-1]

    def _wait_for_pending(self, deadline: float) -> bool:
        """Returns whether the background thread is done with the socket by the deadline."""
        return not self._pending or not wait(self._pending, deadline - time.monotonic()).not_done

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self.close(f"it has been silent for {TIMEOUT_S:g} s")
        except ConnectionResetError:
            self.close("it closed the link")
        except wire.WrongKeyError:
            self.close("it is another pool, or lacks this cluster's secret")
        except (LinkError, OSError) as error:
            self.close(str(error))

    def _handshake(self, address: Address) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        exchange = KeyExchange("target", address.pool, address.secret)
        self._until(deadline).connect((address.host, address.port))
        wire.set_tcp_options(self._socket)
        self._socket.sendall(self._codec.encode(wire.Hello(exchange.public_key)))
        self._codec.start_encryption(exchange, self._receive(wire.Hello, deadline))
        drafter = self._receive(wire.DrafterInfo, deadline)
        self._socket.sendall(self._codec.encode(wire.Confirm()))
        self.drafter = drafter

    def _finish(self, unsent: memoryview, wants_reply: bool) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        self._until(deadline).sendall(unsent)
        if wants_reply:
            self._receive(wire.DraftReply, deadline)  # Discarded: the requests have moved on.

    def _receive(self, kind: type[Expected], deadline: float) -> Expected:
        while (message := self._codec.next_message()) is None:
            data = self._until(deadline).recv(1 << 16)
            if not data:
                raise LinkError("it closed the link")
            self._codec.feed(data)
        if isinstance(message, wire.Refused):
            raise LinkError(f"it refused: {message.reason:.200}")
        if not isinstance(message, kind):
            raise LinkError(f"it sent {type(message).__name__} out of turn")
        return message

    def _until(self, deadline: float) -> socket.socket:
        """Returns the socket, set to block until the deadline at most."""
        self._socket.settimeout(max(deadline - time.monotonic(), 0.0))
        return self._socket
