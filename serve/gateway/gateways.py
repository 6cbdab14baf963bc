"""Calls between the fleet's gateways. They need no head, so they go on while it is down."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from serve.protocol.errors import Unreachable

TIMEOUT_S = 2.0
AVOID_S = 5.0

T = TypeVar("T")
Method = Callable[..., Awaitable[T]]


class Deployment(Protocol):
    """The gateways' Serve deployment. `ray.replicas.Replicas` implements it."""

    @property
    def nodes(self) -> Mapping[str, str]: ...

    async def ask(self, replica: str, method: str, timeout_s: float, *arguments: object) -> Any: ...


class Gateways:
    """Every gateway offers the same methods, so a caller names one by passing its own."""

    def __init__(self, own: str = "gateway", deployment: Deployment | None = None) -> None:
        """Without a deployment, this gateway is the only one."""
        self.own, self._deployment = own, deployment
        self._offered: dict[str, Method[Any]] = {}
        self._avoided_until_s: dict[str, float] = {}

    @property
    def nodes(self) -> Mapping[str, str]:
        """Each running gateway's node. One that is draining is not among them."""
        return (self._deployment and self._deployment.nodes) or {self.own: ""}

    def offer(self, *methods: Method[Any]) -> None:
        self._offered |= {method.__qualname__: method for method in methods}

    async def answer(self, name: str, *arguments: object) -> Any:
        return await self._offered[name](*arguments)

    def ranked(self, subject: str) -> list[str]:
        """The same order in every gateway, so the first can be in charge of `subject`."""
        return sorted(
            self._reachable(), key=lambda each: hashlib.blake2s(f"{subject} {each}".encode()).digest()
        )

    def one_on_each_node(self) -> list[str]:
        nodes = self.nodes
        return list({nodes[each]: each for each in sorted(self._reachable())}.values())

    async def call(
        self, gateway: str, method: Method[T], *arguments: object, timeout_s: float = TIMEOUT_S
    ) -> T:
        """Raises `Unreachable`."""
        if gateway == self.own or not self._deployment:
            return await method(*arguments)
        try:
            answer: T = await self._deployment.ask(
                gateway, "answer_gateway", timeout_s, method.__qualname__, *arguments
            )
        except Unreachable:  # Serve takes seconds to remove a dead one from its list.
            self._avoided_until_s[gateway] = time.monotonic() + AVOID_S
            raise
        return answer

    async def call_each(
        self, gateways: Iterable[str], method: Method[T], *arguments: object, timeout_s: float = TIMEOUT_S
    ) -> dict[str, T]:
        """The answers of those that could be reached."""
        answers: dict[str, T] = {}

        async def ask(gateway: str) -> None:
            with contextlib.suppress(Unreachable):
                answers[gateway] = await self.call(gateway, method, *arguments, timeout_s=timeout_s)

        await asyncio.gather(*map(ask, gateways))
        return answers

    def _reachable(self) -> list[str]:
        now = time.monotonic()
        self._avoided_until_s = {each: until for each, until in self._avoided_until_s.items() if until > now}
        return [each for each in self.nodes if each not in self._avoided_until_s]
