"""Which replica of its pool a target should be linked to."""

import random
from collections.abc import Sequence

from serve.protocol.reports import PoolReport

AVOID_S = 600.0


class PoolSelector:
    def __init__(self, rng: random.Random) -> None:
        self.current: str | None = None
        self._random = rng
        self._avoided_until: dict[str, float] = {}

    def link_failed(self, now: float) -> None:
        """Avoids that replica for a while. An unreachable one has no targets, so it would always win."""
        if self.current:
            self._avoided_until[self.current] = now + AVOID_S
        self.current = None

    def move(self, replicas: Sequence[PoolReport], now: float) -> PoolReport | None:
        """The replica to move to, or None. A move prefills every request again, so it needs an imbalance."""
        avoided = {name: until for name, until in self._avoided_until.items() if until > now}
        self._avoided_until = avoided
        ours = next((each for each in replicas if each.replica == self.current), None)
        if not replicas or (self.current and not ours):
            return None
        best = min(
            replicas,
            key=lambda each: (avoided.get(each.replica, 0), each.load.targets, self._random.random()),
        )
        if ours:
            # Every target sees the same counts, so each moves only with the chance that evens them out.
            surplus = (ours.load.targets - best.load.targets) // 2
            if best.replica in avoided or self._random.random() * ours.load.targets >= surplus:
                return None
        self.current = best.replica
        return best
