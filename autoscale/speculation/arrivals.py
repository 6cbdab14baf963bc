"""How often a step has a prefill in it. Such a step is outside full graphs, whatever K is."""

import math

MEMORY_REQUESTS = 50
QUINTILES = (-1.28, -0.52, 0.0, 0.52, 1.28)  # The middle of each fifth of a normal distribution.


class Arrivals:
    """At a steady load, a request arrives for each that ends. So arrivals follow the tokens generated."""

    def __init__(self) -> None:
        self._requests = self._generated_tokens = self._prefill_tokens = 0.0
        self._prefill_steps = self._prefill_squares = 0.0

    def record_step(self, generated_tokens: int, prefill_tokens: int) -> None:
        self._generated_tokens += generated_tokens
        self._prefill_tokens += prefill_tokens
        self._prefill_steps += prefill_tokens > 0
        self._prefill_squares += prefill_tokens**2

    def record_end(self) -> None:
        kept = 1 - 1 / MEMORY_REQUESTS
        self._requests = kept * self._requests + 1
        self._generated_tokens *= kept
        self._prefill_tokens *= kept
        self._prefill_steps *= kept
        self._prefill_squares *= kept

    def spread(self) -> list[float]:
        """Equally likely sizes of a step's prefill, over their mean. Only some may outgrow the graphs."""
        moment = self._prefill_steps * self._prefill_squares / max(self._prefill_tokens, 1) ** 2
        deviation = math.sqrt(math.log(max(moment, 1.0)))  # Of a lognormal distribution.
        sizes = [math.exp(deviation * quantile) for quantile in QUINTILES]
        return [size * len(sizes) / sum(sizes) for size in sizes]

    def in_a_step(self, generated_tokens: float) -> tuple[float, int]:
        """The chance that a step which generates this much has a prefill, and its tokens if it does."""
        if not (self._requests and self._generated_tokens):
            return 0.0, 0
        expected = generated_tokens * self._requests / self._generated_tokens
        chance = -math.expm1(-expected)
        return chance, round(expected / chance * self._prefill_tokens / self._requests)
