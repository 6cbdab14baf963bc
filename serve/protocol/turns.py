"""Taking turns at costly work, so that no tenant can keep another waiting."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator


class Turns:
    """A tenant may have `each` turns at once. There is one more in all, so it never has every one."""

    def __init__(self, each: int) -> None:
        self.in_all = each + 1
        self._all = asyncio.Semaphore(self.in_all)
        self._by_tenant: defaultdict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(each))
        self._rests_until: dict[str, float] = {}

    def rest(self, tenant: str, seconds: float) -> None:
        """Hold back this tenant's next turn, and nobody else's."""
        self._rests_until[tenant] = time.monotonic() + seconds

    @contextlib.asynccontextmanager
    async def of(self, tenant: str) -> AsyncIterator[None]:
        async with self._by_tenant[tenant]:
            await asyncio.sleep(self._rests_until.get(tenant, 0.0) - time.monotonic())
            async with self._all:
                yield
