"""Which replica of its pool a target should be linked to."""

import random
from collections.abc import Sequence

from serve.reports import PoolReport


def better_replica(
    current: str | None, replicas: Sequence[PoolReport], chance: random.Random
) -> PoolReport | None:
    """None to stay. A move costs the pool a reading of every text, so it takes a clear imbalance."""
    if not replicas:
        return None
    least = min(replicas, key=lambda replica: (replica.load.targets, chance.random()))
    ours = next((replica for replica in replicas if replica.replica == current), None)
    if ours is None:
        return least if current is None else None
    # Every target sees the same counts, so each moves only with the chance that evens them out.
    surplus = (ours.load.targets - least.load.targets) // 2
    return least if chance.random() * ours.load.targets < surplus else None
