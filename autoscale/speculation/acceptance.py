"""How often drafts are accepted, by position, over all requests."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.uint8]

MEMORY_STEPS = 200
MEMORY_DRAFTS = 3000  # A large batch has enough evidence sooner, so it can forget sooner.
FIRST_GUESS, FIRST_GUESS_DRAFTS = 0.7, 2.0
NEIGHBOUR_DRAFTS = 6.0  # How strongly a position is expected to resemble the one before it.

# A sequential test of "2% of first tokens are accepted" against "30% are", in log odds.
MISS, HIT = math.log(0.98 / 0.7), math.log(0.02 / 0.3)
CONVINCED = 16 * MISS


class Acceptance:
    """Fading counts of the drafts that reached each position, and of those accepted there.

    A position is reached if it was verified and all before it were accepted. Others say nothing about it.
    """

    def __init__(self, max_k: int) -> None:
        self.reached: Floats = np.zeros(max_k)
        self.accepted: Floats = np.zeros(max_k)
        self.drafts = 0
        self.useless = False
        self._suspicion = 0.0

    @property
    def undecided(self) -> bool:
        """Whether there have been too few drafts to tell a useless drafter from an unlucky one."""
        return self.drafts * MISS < CONVINCED

    def record(self, verified: Counts, accepted: Counts, steps: int) -> None:
        reached, hits = self._at_least(np.minimum(verified, accepted + 1)), self._at_least(accepted)
        drafts, first_hits = int(reached[0]), int(hits[0])
        kept = math.exp(-steps / MEMORY_STEPS - drafts / MEMORY_DRAFTS)
        self.reached = kept * self.reached + reached
        self.accepted = kept * self.accepted + hits
        self.drafts += drafts
        evidence = first_hits * HIT + (drafts - first_hits) * MISS
        self._suspicion = min(max(self._suspicion + evidence, 0.0), CONVINCED)
        self.useless = self._suspicion > (0.0 if self.useless else CONVINCED - MISS / 2)

    def adopt(self, reached: Sequence[float], accepted: Sequence[float]) -> None:
        # Another replica's traffic is a hint: a few steps of our own must be able to outweigh it.
        weight = min(1.0, 50 / max(reached[0], 1.0))
        self.reached += weight * np.array(reached)
        self.accepted += weight * np.array(accepted)

    def chances(self) -> tuple[Floats, Floats]:
        """The chance that each position is accepted once reached, and the variance of its logarithm."""
        chances, variances = [], []
        chance, weight = FIRST_GUESS, FIRST_GUESS_DRAFTS
        for reached, accepted in zip(self.reached.tolist(), self.accepted.tolist(), strict=True):
            chance = max((accepted + weight * chance) / (reached + weight), 1e-3)
            chances.append(chance)
            variances.append((1 - chance) / chance / (reached + weight + 1))
            weight = NEIGHBOUR_DRAFTS
        return np.array(chances), np.array(variances)

    def _at_least(self, lengths: Counts) -> NDArray[np.intp]:
        """How many of the lengths are at least 1, at least 2, and so on."""
        size = len(self.reached)
        return np.bincount(lengths, minlength=size + 1)[:0:-1].cumsum()[::-1][:size]
