"""How much of a repeat is worth verifying, and when that beats running the drafter."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from autoscale.speculation.cost import StepCost, Work
from autoscale.speculation.options import Forecast, Option


@dataclass(frozen=True)
class LookupTerms:
    """Both go by the length of a request's match."""

    lengths: tuple[int, ...] = ()
    beats_drafter: tuple[bool, ...] = ()

    def left_to_drafter(self, lengths: tuple[int, ...], matches: tuple[int, ...]) -> tuple[int, ...]:
        """The drafter's lengths, with 0 where a repeat is better. It visits only the requests that repeat."""
        left = list(lengths)
        for row in compress(range(len(left)), matches):
            if self.beats_drafter[matches[row]]:
                left[row] = 0
        return tuple(left)


def lookup_terms(outlook: Forecast, best: Option, max_k: int, cost: StepCost) -> LookupTerms:
    """A draft is worth the tokens it should gain, less those that the engine could have made in its time."""
    load, chances = outlook.load, np.array(outlook.load.repeat_chances)
    requests = load.expected
    repeating = max(1, np.count_nonzero(load.matches))
    lengths = np.arange(max_k + 1)
    seconds, _ = cost.predict(
        [Work(requests, 0, n, n * repeating, load.context_tokens) for n in lengths.tolist()]
    )
    rate = outlook.tokens_per_s[outlook.options.index(best)]

    # A match grows as its repeat goes on.
    ahead = np.minimum(np.add.outer(np.arange(len(chances)), lengths[:-1]), len(chances) - 1)
    gained = np.pad(chances[ahead].cumprod(axis=1).cumsum(axis=1), ((0, 0), (1, 0)))
    worth = gained - rate * np.maximum(seconds - seconds[0], 0) / repeating
    drafters_worth = max((rate * seconds[0] - requests) / (load.draftable + load.joining), 0.0)
    return LookupTerms(
        tuple(worth.argmax(axis=1).tolist()), tuple((worth.max(axis=1) > drafters_worth).tolist())
    )
