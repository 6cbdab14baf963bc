"""Stored responses, across the fleet. Two gateways hold each, so it outlives either."""

import time

from serve.gateway.gateways import Gateways
from serve.gateway.responses.cache import ResponseCache, Stored

COPIES = 2


class ResponseStore:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways, self._cache = gateways, ResponseCache()
        gateways.offer(self._put_here, self._get_here, self._delete_here)

    async def put(self, tenant: str, name: str, stored: Stored) -> None:
        if not await self._gateways.call_each(self._holders(name), self._put_here, tenant, name, stored):
            await self._put_here(tenant, name, stored)

    async def get(self, tenant: str, name: str) -> Stored | None:
        """Once gateways have come or gone, it may be in any of them, and an outdated copy in another."""
        found = []
        for asked in (self._holders(name)[:1], list(self._gateways.nodes)):
            answers = await self._gateways.call_each(asked, self._get_here, tenant, name)
            if found := sorted(filter(None, answers.values()), key=lambda each: each.runner is not None):
                break
        return found[0] if found else None

    async def delete(self, tenant: str, name: str) -> bool:
        answers = await self._gateways.call_each(self._gateways.nodes, self._delete_here, tenant, name)
        return any(answers.values())

    def expire(self) -> None:
        self._cache.expire(time.monotonic())

    def _holders(self, name: str) -> list[str]:
        """On different hosts, if there are several."""
        nodes, ranked = self._gateways.nodes, self._gateways.ranked(name)
        return [*ranked[:1], *sorted(ranked[1:], key=lambda each: nodes[each] == nodes[ranked[0]])][:COPIES]

    async def _put_here(self, tenant: str, name: str, stored: Stored) -> None:
        self._cache.put(tenant, name, stored, time.monotonic())

    async def _get_here(self, tenant: str, name: str) -> Stored | None:
        return self._cache.get(tenant, name)

    async def _delete_here(self, tenant: str, name: str) -> bool:
        return self._cache.delete(tenant, name)
