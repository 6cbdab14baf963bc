"""A step, in the terms that its time depends on."""

import math
from typing import NamedTuple


class Work(NamedTuple):
    """What a step does."""

    requests: int
    passes: int
    """The tokens drafted for each request. A drafter of blocks makes them all in one pass."""
    longest: int
    """The longest draft verified."""
    draft_tokens: int
    context_tokens: int
    prefill_tokens: int = 0
    caught_up_tokens: int = 0

    @property
    def is_equal(self) -> bool:
        return self.draft_tokens == self.requests * self.longest

    def without_drafting(self) -> "Work":
        return self._replace(passes=0, caught_up_tokens=0)

    def amounts(
        self, knee: float = math.inf, padding: int = 0, max_passes: float = math.inf
    ) -> tuple[float, ...]:
        """In the order of the weights in `cost.py`. Beyond `knee` tokens, a step is compute-bound."""
        requests, passes, longest, drafts, context, prefill, caught_up = self
        tokens = requests + drafts + padding
        return (
            prefill,
            tokens,
            requests,
            context,
            min(passes, max_passes),
            passes * requests,
            min(passes, 1),
            min(longest, 1),
            caught_up,
            min(caught_up, 1),
            max(tokens - knee, 0.0),
        )


class Timing(NamedTuple):
    work: Work
    seconds: float
