"""Which host takes a model's next replica."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Spot:
    """A host that has room for the replica."""

    gpus: int
    free_gpus: int
    siblings: int
    """Replicas of the same model that it has already."""
    replicas: int
    """Of every model."""


def choose(spots: Mapping[str, Spot], gpus: int, hosts_in_use: int) -> str:
    """A model gets a second host, so that it outlives the first. Beyond that, idle hosts are kept whole.

    The replica needs `gpus`, and its model is on `hosts_in_use` so far.
    """

    def cost(host: str) -> tuple[bool, bool, int, int, int, str]:
        spot = spots[host]
        shares_fate = hosts_in_use == 1 and spot.siblings > 0
        breaks_up = 0 < gpus < spot.gpus == spot.free_gpus
        return shares_fate, breaks_up, spot.siblings, spot.free_gpus if gpus else 0, spot.replicas, host

    return min(spots, key=cost)
