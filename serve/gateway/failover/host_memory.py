"""Whether this host has recently run out of memory. A replica that is killed for it cannot report that."""

import asyncio
import math
import time
from pathlib import Path

from serve.ray.node import total_memory, used_memory

PERIOD_S = 0.5
RECENT_S = 30.0
SHORT_SHARE = 0.9  # Ray kills a worker at 0.95. Its figures respect a container's limit.


class HostMemory:
    def __init__(self) -> None:
        self._total, self._kills = total_memory(), _oom_kill_count()
        self._short_s = -math.inf

    def was_short(self) -> bool:
        self._sample()
        return time.monotonic() - self._short_s < RECENT_S

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(PERIOD_S)
            self._sample()

    def _sample(self) -> None:
        earlier, self._kills = self._kills, _oom_kill_count()
        if self._kills != earlier or used_memory() > SHORT_SHARE * self._total:
            self._short_s = time.monotonic()


def _oom_kill_count() -> str:
    return Path("/proc/vmstat").read_text().partition("\noom_kill ")[2].partition("\n")[0]
