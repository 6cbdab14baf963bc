"""The gain: the time that recent work would have taken at K=0, over the time that it took.

It counts the drafts that arrived, from any source, and the tokens that they gained. The cost model says how
long those steps take beside steps at K=0, which takes the machine's drift out of the comparison.
"""

import math
from operator import add
from typing import NamedTuple

import numpy as np

from autoscale.speculation.cost import StepCost
from autoscale.speculation.work import Work

MEMORY_STEPS, AGE_EVERY_STEPS = 1000, 50
MIN_PLAIN_STEPS = 4  # Without them the cost of K=0 is an extrapolation, however sure the model is.
MAX_ERROR, TIMING_ERROR = 0.05, 0.045
# The filter expects costs to wander. Where steps are steadier than this, its variance overstates its error.
ROUGH_NOISE, MIN_ERROR_SHARE = 0.1, 0.5


class Gain(NamedTuple):
    ratio: float
    error: float
    """The standard deviation of its logarithm."""

    @property
    def if_known(self) -> float | None:
        return self.ratio if self.error <= MAX_ERROR else None

    @property
    def needs_timing(self) -> bool:
        """Whether K=0 should be timed, because the gain is unknown or soon will be."""
        return self.error > TIMING_ERROR


UNKNOWN = Gain(1.0, math.inf)


class GainMeter:
    def __init__(self) -> None:
        self._plain_steps = self._steps = 0
        self.restart()

    def restart(self) -> None:
        # For each kind of step, decaying sums of: steps, the steps that their drafts saved, and their `Work`.
        self._kinds: dict[tuple[int, ...], list[float]] = {}
        self._prefill_s = self._prefill_read_tokens = 0.0

    def count_if_plain(self, work: Work) -> None:
        self._plain_steps += not (work.passes or work.longest or work.prefill_tokens)

    def record(self, work: Work, accepted: int, seconds: float) -> None:
        if not work.requests:  # The cost model is not fitted to steps that only prefill.
            self._prefill_s += seconds
            self._prefill_read_tokens += work.caught_up_tokens
            return
        self.count_if_plain(work)
        kind = (
            work.passes,
            work.longest,
            work.is_equal,
            work.requests.bit_length(),
            work.prefill_tokens > 0,
            work.caught_up_tokens > 0,
        )
        amounts, sums = [1, accepted / work.requests, *work], self._kinds.get(kind)
        self._kinds[kind] = list(map(add, sums, amounts)) if sums else amounts
        self._steps += 1
        if self._steps % AGE_EVERY_STEPS == 0:
            self._age()

    def read(self, cost: StepCost) -> Gain:
        if self._plain_steps < MIN_PLAIN_STEPS or not self._kinds:
            return UNKNOWN
        works, weights = [], []  # A weight is how often that work is done: as things went, and at K=0.
        for (_, _, is_equal, *_), (steps, saved, *sums) in self._kinds.items():
            work = Work(*(round(total / steps) for total in sums))
            if is_equal:  # Rounding must not make it look unequal.
                work = work._replace(draft_tokens=work.requests * work.longest)
            plain = Work(work.requests, 0, 0, 0, work.context_tokens)
            works += [work, plain._replace(prefill_tokens=work.prefill_tokens), plain]
            weights += [(steps, 0.0), (0.0, steps), (0.0, saved)]
        seconds, covariance = cost.predict(works)
        taken, at_k_0 = np.transpose(weights) * seconds
        taken_s = taken.sum() + self._prefill_s
        at_k_0_s = at_k_0.sum() + max(self._prefill_s - self._prefill_read_tokens * cost.read_s, 0.0)
        slope = at_k_0 / at_k_0_s - taken / taken_s
        deviation = math.sqrt(max(slope @ covariance @ slope, 0.0))
        share = min(max(cost.noise / ROUGH_NOISE, MIN_ERROR_SHARE), 1.0)
        return Gain(float(at_k_0_s / taken_s), deviation * share)

    def _age(self) -> None:
        kept = 1 - AGE_EVERY_STEPS / MEMORY_STEPS
        self._prefill_s *= kept
        self._prefill_read_tokens *= kept
        self._kinds = {
            kind: [total * kept for total in sums] for kind, sums in self._kinds.items() if sums[0] > 0.1
        }
