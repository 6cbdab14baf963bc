"""How often drafts are accepted, over all requests.

    chance of acceptance, once reached = the position's chance + an offset for the draft's length

A position is reached if it was verified and all before it were accepted; other drafts say nothing about it.
The offset is there because a block drafter's early tokens get worse as its block grows.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from autoscale.speculation.kalman import Floats, KalmanState

Counts = NDArray[np.uint8]

PRIOR_CHANCE = 0.7
# Standard deviations of the prior.
LEVEL_SPREAD = 0.25  # All positions move together when the text changes.
POSITION_SPREAD = 0.05  # From one position to the next, and again for each alone.
OFFSET_SPREAD = 0.008  # From one length to the next.
POSITION_MEMORY_STEPS, OFFSET_MEMORY_STEPS = 4000, 20_000
DRIFT = 0.008  # How far all positions may move in one step.

# A sequential test of "2% of first tokens are accepted" against "30% are", in log odds.
MISS, HIT = math.log(0.98 / 0.7), math.log(0.02 / 0.3)
USELESS_LOG_ODDS = 16 * MISS
TEST_DRAFTS = 32  # Enough for a verdict in spite of a lucky hit.


class Acceptance:
    def __init__(self, max_k: int, blocks: Sequence[int] = ()) -> None:
        self._max_k = max_k
        # By K, the length that has its offset. All the Ks that are cut from one block share that block's.
        self._lengths = np.array([next((n for n in blocks if n >= k), max(k, 1)) for k in range(max_k + 1)])
        walk = np.minimum.outer(np.arange(max_k), np.arange(max_k))
        covariance = np.zeros((2 * max_k, 2 * max_k))
        covariance[:max_k, :max_k] = LEVEL_SPREAD**2 + POSITION_SPREAD**2 * (walk + np.eye(max_k))
        covariance[max_k:, max_k:] = OFFSET_SPREAD**2 * walk
        memory = np.repeat([float(POSITION_MEMORY_STEPS), OFFSET_MEMORY_STEPS], max_k)
        self.state = KalmanState(np.repeat([PRIOR_CHANCE, 0.0], max_k), covariance, memory)
        self.drafts = 0
        self.useless = False
        self._log_odds = 0.0
        self._bias = 0.0

    @property
    def informed(self) -> bool:
        """Whether the estimates come from verified drafts, on this replica or another."""
        return bool(self.drafts) or self.state.adopted

    @property
    def undecided(self) -> bool:
        """Whether there have been too few drafts to tell a useless drafter from an unlucky one."""
        return self.drafts * MISS < USELESS_LOG_ODDS

    @property
    def is_suspect(self) -> bool:
        """Whether the drafter has begun with misses, and a few more drafts would show if it is useless."""
        return self._log_odds > 0 and not self.useless and self.drafts < TEST_DRAFTS

    def chances(self, ks: list[int]) -> Floats:
        """The chance of acceptance once reached, with a row for each K and a column for each position."""
        positions, offsets = self.state.mean[: self._max_k], self.state.mean[self._max_k - 1 :]
        chances: Floats = np.minimum(np.maximum(positions + offsets[self._lengths[ks], None], 0.001), 0.999)
        return chances

    def covariance(self, ks: list[int], slopes: Floats) -> Floats:
        """The covariance of one value for each K, given each value's gradient in that K's chances."""
        by_offset = np.equal.outer(self._lengths[ks], range(1, self._max_k + 1)) * slopes.sum(
            axis=1, keepdims=True
        )
        gradient = np.concatenate([slopes, by_offset], axis=1)
        return self.state.covariance_of(gradient)

    def age(self, steps: int) -> None:
        self.state.age(steps)
        if self.state.covariance[0, 0] < LEVEL_SPREAD**2:
            self._add_variance(steps * DRIFT**2)

    def record(self, k: int, verified: Counts, accepted: Counts) -> None:
        """Learn from the drafts of steps whose longest draft had `k` tokens."""
        reached = _at_least(np.minimum(verified, accepted + 1), k)
        depth = int(np.count_nonzero(reached))
        reached, hits = reached[:depth], _at_least(accepted, k)[:depth]
        self._test_usefulness(int(reached[0]), int(hits[0]))

        slopes = np.eye(depth, 2 * self._max_k)
        slopes[:, self._max_k + self._lengths[k] - 1] = 1
        expected = slopes @ self.state.mean
        errors = hits / reached - expected
        noises = np.maximum(expected * (1 - expected), 0.06) / reached
        self._bias += (errors[0] / math.sqrt(noises[0] + self.state.covariance[0, 0]) - self._bias) / 8
        if abs(self._bias) > 0.85:  # Errors keep falling on one side: the text has changed.
            self._bias = 0.0
            self._add_variance(min(errors[0] ** 2, LEVEL_SPREAD**2))
        self.state.update_many(slopes, errors, noises)

    def _add_variance(self, variance: float) -> None:
        self.state.covariance[: self._max_k, : self._max_k] += variance

    def _test_usefulness(self, drafts: int, hits: int) -> None:
        self.drafts += drafts
        self._log_odds = min(max(self._log_odds + hits * HIT + (drafts - hits) * MISS, 0.0), USELESS_LOG_ODDS)
        self.useless = self._log_odds > (0.0 if self.useless else USELESS_LOG_ODDS - MISS / 2)


def _at_least(lengths: Counts, k: int) -> NDArray[np.intp]:
    """How many of the lengths are at least 1, at least 2, and so on to `k`."""
    return np.bincount(lengths, minlength=k + 1)[:0:-1].cumsum()[::-1][:k]
