"""An engine interpolated between measurements of a real one, each at a fixed number of streams."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from autoscale.simulation.engine import Lengths, Pace, accepted_length

LEAST_CROWDING = 0.01  # Of a lone request's time. Noise can make a larger batch look faster for each request.


@dataclass(frozen=True)
class Level:
    streams: int
    tokens_per_s: float
    """Over wall time, prefills included."""
    per_token_s: float
    first_token_s: float
    k: float = 0.0
    acceptance: float = 0.0


@dataclass(frozen=True)
class CalibratedEngine:
    """A token's share of wall time is `streams / tokens_per_s`. Between levels, that is a line."""

    levels: tuple[Level, ...]
    """Two or more, in order, from one stream."""
    lengths: Lengths
    max_batch: float

    def pace(self, batch: float, acceptance: float | None) -> Pace:
        """At another acceptance, K stays as it was measured."""
        lone = self.levels[0]
        place = min(
            bisect_right(self.levels, batch + 1, key=lambda level: level.streams), len(self.levels) - 1
        )
        low, high = self.levels[place - 1 : place + 1]
        low_s, high_s = self._per_token_s(low, acceptance), self._per_token_s(high, acceptance)
        crowding_s = max((high_s - low_s) / (high.streams - low.streams), LEAST_CROWDING * lone.per_token_s)
        alone_s = max(low_s - crowding_s * (low.streams - 1), LEAST_CROWDING * lone.per_token_s)
        near = low if batch + 1 < (low.streams * high.streams) ** 0.5 else high
        length = accepted_length(near.k, near.acceptance if acceptance is None else acceptance)
        return Pace(near.k, length, alone_s, crowding_s, lone.first_token_s - length * lone.per_token_s)

    def tokens_per_s(self, streams: int) -> float:
        """What `specfleet bench --concurrency` would measure."""
        return streams / (self.pace(streams - 1, None).per_token_s(streams - 1) + self._own_prefill_s)

    @property
    def _own_prefill_s(self) -> float:
        """Spread over the answer's tokens."""
        return 1 / self.levels[0].tokens_per_s - self.levels[0].per_token_s

    def _per_token_s(self, level: Level, acceptance: float | None) -> float:
        seconds = level.streams / level.tokens_per_s - self._own_prefill_s
        if acceptance is None:
            return seconds
        prefills_s = min(max(self._own_prefill_s, 0) * (level.streams - 1), seconds)
        slowdown = accepted_length(level.k, level.acceptance) / accepted_length(level.k, acceptance)
        return prefills_s + (seconds - prefills_s) * slowdown


def chance_of_acceptance(by_position: Sequence[float]) -> float:
    """Fits one acceptance rate for all positions, from the share of drafts accepted up to each."""
    reached = sum(before for before, _ in pairwise((1.0, *by_position)))
    return min(sum(by_position) / reached, 1.0) if reached else 0.0
