"""What a copied draft is worth: the tokens it should gain, less those the engine could make in its time."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

LONGEST_MATCH = 16  # Longer matches count as the longest.
PRIOR_TRIALS, MEMORY_TRIALS = 8, 200


@dataclass(frozen=True)
class LookupPrices:
    """From the controller, at the present load, in tokens. By default nothing is worth verifying."""

    costs: tuple[float, ...] = (0.0,)
    """Of verifying one request's draft, by its length. Infinite for a length that the step cannot have."""
    drafters_worth: float = math.inf
    """What the drafter's usual draft is worth."""
    threshold: float = math.inf
    """What a copy must be worth for the drafter not to be asked at all."""
    reading: float = 0.0
    """Of each token that a sleeping drafter must read before it can draft."""


class Offer(NamedTuple):
    length: int
    worth: float
    reach: float = 1.0
    """The chance that the steps in flight lead to where the draft begins."""


class Finder(Protocol):
    def offers(self, prices: LookupPrices, lag: int) -> dict[str, Offer]:
        """By request, the drafts that are worth verifying. About `lag` unknown tokens come before them."""

    def continuation(self, request: str, length: int) -> list[int]:
        """Exactly so many tokens, from the end of the text that it has read."""

    def forget(self, request: str) -> None: ...


class MatchChances:
    """The chance that a match goes on for one more token, by its length.

    Every match is scored against the tokens that follow, whether or not it was drafted. So the chances
    stay current at no cost to the engine, and need no probes.
    """

    def __init__(self, head_start: int = 0) -> None:
        matches = range(head_start, head_start + LONGEST_MATCH + 1)
        self.chances = [match / (match + 2) for match in matches]
        self._trials = [PRIOR_TRIALS] * len(self.chances)
        self._priced: tuple[LookupPrices | None, list[Offer]] = None, []

    def record(self, match: int, went_on: bool) -> None:
        self._trials[match] = min(self._trials[match] + 1, MEMORY_TRIALS)
        self.chances[match] += (went_on - self.chances[match]) / self._trials[match]

    def offers(self, prices: LookupPrices) -> list[Offer]:
        """By match. They are worked out again when the controller has new prices."""
        if self._priced[0] is not prices:
            places = np.add.outer(np.arange(LONGEST_MATCH + 1), np.arange(len(prices.costs) - 1))
            chances = np.array(self.chances)[
                np.minimum(places, LONGEST_MATCH)
            ]  # A match grows as it goes on.
            worth = np.pad(chances.cumprod(axis=1).cumsum(axis=1), ((0, 0), (1, 0))) - prices.costs
            self._priced = prices, list(map(Offer, worth.argmax(axis=1).tolist(), worth.max(axis=1).tolist()))
        return self._priced[1]
