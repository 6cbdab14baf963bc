"""Which replica of its pool a target should be linked to."""

import random
from collections.abc import Sequence

from serve.protocol.reports import PoolReport

SHUN_S = 600.0


class Choice:
    def __init__(self, chance: random.Random) -> None:
        self.current: str | None = None
        self._chance = chance
        self._shunned_until: dict[str, float] = {}

    def link_failed(self, now: float) -> None:
        """A replica that Ray reaches and we do not has no targets, so it would look the best for ever."""
        if self.current:
            self._shunned_until[self.current] = now + SHUN_S
        self.current = None

    def move(self, replicas: Sequence[PoolReport], now: float) -> PoolReport | None:
        """None to stay. A move costs the pool a reading of every text, so it takes a clear imbalance."""
        shunned = {name: until for name, until in self._shunned_until.items() if until > now}
        self._shunned_until, chance = shunned, self._chance
        ours = next((each for each in replicas if each.replica == self.current), None)
        if not replicas or (self.current and not ours):
            return None
        best = min(
            replicas, key=lambda each: (shunned.get(each.replica, 0), each.load.targets, chance.random())
        )
        if ours:
            # Every target sees the same counts, so each moves only with the chance that evens them out.
            surplus = (ours.load.targets - best.load.targets) // 2
            if best.replica in shunned or chance.random() * ours.load.targets >= surplus:
                return None
        self.current = best.replica
        return best
