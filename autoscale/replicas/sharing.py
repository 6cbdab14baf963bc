"""Who gets the GPUs when the cluster cannot give every deployment what it wants."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Claim(NamedTuple):
    priority: int
    gpus_each: int
    held: int
    """Replicas last granted."""
    wanted: int
    minimum: int
    missing_target: bool


def share(claims: Mapping[str, Claim], gpus: int) -> dict[str, int]:
    """Replicas for each claim on one kind of GPU.

    Everyone keeps what they hold and still want. Free GPUs go to minimums first, then by priority. A claim
    that misses its target also takes from lower priorities, the lowest first, down to their minimums.
    """
    order = sorted(claims, key=lambda name: (-claims[name].priority, not claims[name].missing_target, name))
    granted = {name: min(c.held, c.wanted) if c.gpus_each else c.wanted for name, c in claims.items()}
    order = [name for name in order if claims[name].gpus_each]

    def free() -> int:
        return gpus - sum(granted[name] * claims[name].gpus_each for name in order)

    def spare(name: str) -> int:
        return max(granted[name] - claims[name].minimum, 0)

    def grow(name: str, goal: int, donors: list[str]) -> None:
        within_reach = free() + sum(spare(donor) * claims[donor].gpus_each for donor in donors)
        more = min(goal - granted[name], within_reach // claims[name].gpus_each)
        if more > 0:
            granted[name] += more
            reclaim(donors)

    def reclaim(donors: list[str]) -> None:
        for donor in reversed(donors):
            granted[donor] -= min(spare(donor), max(math.ceil(-free() / claims[donor].gpus_each), 0))

    reclaim(order)  # The cluster may have lost a node.
    for name in order:
        lower = [other for other in order if claims[other].priority < claims[name].priority]
        grow(name, min(claims[name].minimum, claims[name].wanted), lower)
    for name in order:
        lower = [other for other in order if claims[other].priority < claims[name].priority]
        grow(name, claims[name].wanted, lower if claims[name].missing_target else [])
    return granted
