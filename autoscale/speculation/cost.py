"""How long a step takes: a model of any engine, fitted online by an extended Kalman filter.

    log seconds = pace + log(1 + sum of weight * amount of work) + corrections

The sum carries what is learned at one batch size and K to all others. The corrections, by token count and
by K, bend it into the knees and stairs of the real engine. The pace absorbs a machine that drifts.
"""

import math
from collections import deque
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from autoscale.speculation.belief import Belief, Floats


class Work(NamedTuple):
    """What a step does."""

    requests: int
    passes: int
    longest: int
    """The longest draft verified."""
    draft_tokens: int
    context_tokens: int
    prefill_tokens: int = 0
    backlog_tokens: int = 0
    """Tokens generated while the drafter rested, which it may have to catch up on now."""

    def amounts(self) -> tuple[float, ...]:
        """In the order of `GUESSES`."""
        requests, passes, longest, draft_tokens, context_tokens, prefill_tokens, backlog_tokens = self
        tokens = requests + draft_tokens
        unequal = draft_tokens != requests * longest
        return (
            prefill_tokens,
            tokens,
            requests,
            context_tokens,
            passes,
            passes * requests,
            passes > 0,
            longest > 0,
            unequal,
            backlog_tokens,
        )


# Each kind of work's cost, as a share of an empty step's. Engines differ from these by orders of magnitude.
GUESSES = (0.02, 0.02, 0.004, 1e-5, 0.1, 0.002, 0.05, 0.03, 0.03, 0.001)
GUESS_SPREAD = 1.2  # Like every spread here, a standard deviation of a logarithm.
KNOTS, KNOTS_PER_DOUBLING = 27, 2
KNEE_SPREAD, STAIR_SPREAD, K_SPREAD = 0.15, 0.06, 0.05
WEIGHT_MEMORY_STEPS, CORRECTION_MEMORY_STEPS = 200_000, 6000
UPSET_STEPS = 2000  # A change of regime ages what we know by this much.
WARM_UP_STEPS = 3
AGE_EVERY_STEPS = 32

PACE, PREFILL, WEIGHTS = 0, 1, slice(1, 1 + len(GUESSES))
BY_TOKENS = WEIGHTS.stop
BY_PASSES = BY_TOKENS + KNOTS


class StepCost:
    def __init__(self, max_k: int) -> None:
        self._by_longest = BY_PASSES + max_k + 1
        size = self._by_longest + max_k + 1
        mean = np.zeros(size)
        mean[WEIGHTS] = np.log(GUESSES)
        covariance = np.diag([0.01] + [GUESS_SPREAD**2] * len(GUESSES) + [K_SPREAD**2] * (size - BY_TOKENS))
        doublings = np.subtract.outer(range(KNOTS), range(KNOTS)) / KNOTS_PER_DOUBLING
        knees = KNEE_SPREAD**2 * np.exp(-((doublings / 2) ** 2))
        covariance[BY_TOKENS:BY_PASSES, BY_TOKENS:BY_PASSES] = knees + STAIR_SPREAD**2 * np.eye(KNOTS)
        memory = np.where(np.arange(size) < BY_TOKENS, WEIGHT_MEMORY_STEPS, CORRECTION_MEMORY_STEPS)
        self.belief = Belief(mean, covariance, memory)
        self.noise = 0.12
        self._steps = 0
        self._bias = 0.0
        self._recent_ks: deque[int] = deque(maxlen=5)

    @property
    def ready(self) -> bool:
        return self._steps >= WARM_UP_STEPS

    def predict(self, works: Sequence[Work]) -> tuple[Floats, Floats]:
        """Each work's seconds, and the covariance of their logarithms."""
        logs, slopes = self._linearise(works)
        return np.exp(logs), slopes @ self.belief.covariance @ slopes.T

    def record(self, work: Work, seconds: float) -> None:
        logs, slopes = self._linearise([work])
        error, slope = math.log(seconds) - logs[0], slopes[0]
        self._steps += 1
        self._recent_ks.append(work.passes)
        if self._steps <= WARM_UP_STEPS:
            # First steps are often many times too slow, and never too fast.
            self.belief.mean[PACE] += error if self._steps == 1 else min(error, 0.0)
            return
        if self._steps % AGE_EVERY_STEPS == 0:
            self.belief.age(AGE_EVERY_STEPS)
        self.belief.covariance[PACE, PACE] += (self.noise / 10) ** 2

        noise = self.noise**2 + (slope.item(PREFILL) / 2) ** 2  # Prefills vary in ways that we cannot see.
        surprise = error / math.sqrt(self.belief.doubt(slope) + noise)
        capped = max(-3.0, min(surprise, 3.0))
        if not work.prefill_tokens:
            self.noise *= math.sqrt(1 + (capped**2 - 1) / min(self._steps + 8, 100))
            self.noise = min(max(self.noise, 0.02), 0.5)
        self._bias += (capped - self._bias) / 8
        # A slow step may be a stall. A run of them, or one far too fast, means that something has changed.
        if abs(self._bias) > 0.95 or surprise < -4:
            self._bias = 0.0
            self._reopen(work, min(error**2, 1.0))
        else:
            noise += max(abs(error) - 2.5 * math.sqrt(noise), 0.0) ** 2
        self.belief.update(slope, error, noise)

    def _reopen(self, work: Work, variance: float) -> None:
        """The change may be in the whole machine or in this K alone. Probes will tell."""
        self.belief.age(UPSET_STEPS)
        covariance = self.belief.covariance
        just_switched = len(set(self._recent_ks)) > 1
        covariance[PACE, PACE] += variance * (0.25 if just_switched else 1.0)
        for index in BY_PASSES + work.passes, self._by_longest + work.longest:
            covariance[index, index] += variance / 4

    def _linearise(self, works: Sequence[Work]) -> tuple[list[float], Floats]:
        """Each work's log seconds, and the gradient of that with respect to the state."""
        state = self.belief.mean.tolist()
        weights = list(map(math.exp, state[WEIGHTS]))
        logs, slopes = [], np.zeros((len(works), len(state)))
        for work, slope in zip(works, slopes, strict=True):
            parts = list(map(mul, weights, work.amounts()))
            total = 1 + sum(parts)
            slope[WEIGHTS] = [part / total for part in parts]
            place = min(KNOTS_PER_DOUBLING * math.log2(work.requests + work.draft_tokens), KNOTS - 1.001)
            knot, past = BY_TOKENS + int(place), place % 1
            decode = 1 - parts[0] / total
            log = math.log(total)
            for index, share in (
                (PACE, 1.0),
                (knot, decode * (1 - past)),
                (knot + 1, decode * past),
                (BY_PASSES + work.passes, decode),
                (self._by_longest + work.longest, decode),
            ):
                slope[index] = share
                log += share * state[index]
            logs.append(log)
        return logs, slopes
