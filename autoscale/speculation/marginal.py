"""The one rule: a draft token is worth having while its chance of being accepted exceeds its marginal cost.

Costs are counted in tokens: those that the engine could have made in the same time. The rule trims a hard
request's draft, ends a draft by the drafter's confidence and sizes a lookup.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from autoscale.speculation.cost import StepCost
from autoscale.speculation.work import Work

BANDS = (0.15, 0.25, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)  # Band edges, in the drafter's own probability.
PRIOR_TRIALS, MEMORY_TRIALS, OVERALL_TRIALS = 8, 200, 50
PRIOR_CHANCE = 0.8


def verifying_cost(cost: StepCost, whole: Work, tokens_per_s: float) -> float:
    """The cost of verifying one draft token, from the time that a step would save without its drafts."""
    cut = whole._replace(longest=0, draft_tokens=0)
    (whole_s, cut_s), _ = cost.predict([whole, cut])
    return float(tokens_per_s * max(whole_s - cut_s, 0.0) / whole.draft_tokens)


class Calibration:
    """How often the target accepts a token, by band of confidence."""

    def __init__(self) -> None:
        self.chances = [*BANDS, BANDS[-1]]
        self.overall = PRIOR_CHANCE
        self._trials = [PRIOR_TRIALS] * len(self.chances)

    def record(self, confidence: float, accepted: bool) -> None:
        band = bisect(BANDS, confidence)
        self._trials[band] = min(self._trials[band] + 1, MEMORY_TRIALS)
        self.chances[band] += (accepted - self.chances[band]) / self._trials[band]
        self.overall += (accepted - self.overall) / OVERALL_TRIALS


@dataclass(frozen=True)
class MarginalCosts:
    """What a drafter needs to apply the rule by itself, a token at a time."""

    chances: tuple[float, ...]
    """The chance of acceptance, by band of confidence."""
    verifying: float
    """The cost of verifying one draft token."""
    per_row: float
    """The cost of one more request in a draft pass."""
    per_pass: float
    """The fixed cost of a draft pass."""
    tokens_per_s: float
    next_chance: float = PRIOR_CHANCE
    """The chance that a token which has not been drafted yet will be accepted."""

    @classmethod
    def free(cls) -> Self:
        """Nothing is cut and no draft ends early."""
        return cls(tuple(Calibration().chances), -1.0, 0.0, 0.0, 0.0)

    @property
    def is_valid(self) -> bool:
        chances, *numbers = vars(self).values()
        return len(chances) == len(BANDS) + 1 and all(map(math.isfinite, (*chances, *numbers)))

    def chance(self, confidence: float) -> float:
        return self.chances[bisect(BANDS, confidence)]

    def appraise(self, chances: Iterable[float]) -> tuple[int, float]:
        """How many of a draft's tokens are worth verifying, and their expected net gain in tokens."""
        length, profit, survival = 0, 0.0, 1.0
        for chance in chances:
            survival *= chance
            if survival <= self.verifying:
                break
            length, profit = length + 1, profit + survival - self.verifying
        return length, profit

    def prospect(self, survival: float) -> float:
        """The gain from drafting one more token, after tokens that are all accepted with this chance."""
        return survival * self.next_chance - self.verifying - self.per_row

    def worth_a_pass(self, survivals: Sequence[float]) -> list[int]:
        """Which of these drafts to extend. None, unless together they pay for the pass."""
        prospects = list(map(self.prospect, survivals))
        rows = [row for row, prospect in enumerate(prospects) if prospect > 0]
        return rows if sum(prospects[row] for row in rows) > self.per_pass else []
