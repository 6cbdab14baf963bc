"""Whether a new drafter is better than the one before: on held-out text, and then in service."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

LEAST_GAIN, WINNING_DEVIATIONS = 0.005, 2.0
# Live traffic differs from one hour to the next, and one request's drafts are alike. So a fall must be plain.
LEAST_FALL, FALLING_DEVIATIONS = 0.03, 4.0
FEWEST_DRAFTS, TRIAL_DRAFTS = 100, 5000


class Tally(NamedTuple):
    """Of drafts' first tokens."""

    accepted: int = 0
    drafted: int = 0

    @property
    def share(self) -> float:
        return self.accepted / max(self.drafted, 1)

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(self.accepted - earlier.accepted, self.drafted - earlier.drafted)


def total(tallies: Sequence[Tally]) -> Tally:
    return Tally(sum(each.accepted for each in tallies), sum(each.drafted for each in tallies))


def wins(before: Sequence[Tally], after: Sequence[Tally]) -> bool:
    """Both were tried on the same texts. The gain must be worth having, and beyond their spread."""
    gains = [new.accepted - old.accepted for old, new in zip(before, after, strict=True)]
    if len(gains) < 2 or total(after).share < total(before).share + LEAST_GAIN:
        return False
    return statistics.fmean(gains) > WINNING_DEVIATIONS * statistics.stdev(gains) / math.sqrt(len(gains))


def has_fallen(before: Tally, after: Tally) -> bool:
    if min(before.drafted, after.drafted) < FEWEST_DRAFTS:
        return False
    share = total([before, after]).share
    deviation = math.sqrt(share * (1 - share) * (1 / before.drafted + 1 / after.drafted))
    return before.share - after.share > max(LEAST_FALL, FALLING_DEVIATIONS * deviation)
