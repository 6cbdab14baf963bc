"""When to try a plan that looks worse than the best, in case it is not."""

import math
import random
from collections.abc import Collection

from autoscale.speculation.options import Forecast, Option

PROBE_STEPS = 2
REST_STEPS = 2  # A probe's results come late, and the next one should know them.
HORIZON_STEPS = 200  # How long a discovery is expected to stay useful.
BUDGET = 0.01  # The share of time that probes may lose.
SAVINGS_STEPS = 3.0  # The most that can be saved up, which a cold start begins with.
SWITCH_STEPS = 0.1  # Charged on every probe, so that options that tie do not take turns for ever.


class Prober:
    """Spends a small budget, counted in steps of the best plan, on the probes that promise most."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._credit = SAVINGS_STEPS
        self._quiet_steps = 0

    def tick(self) -> None:
        self._credit = min(self._credit + BUDGET, SAVINGS_STEPS)
        self._quiet_steps += 1

    def pick(
        self, forecast: Forecast, best: Option, choices: Collection[int], noise: float, undecided: bool
    ) -> Option | None:
        if self._credit <= 0 or self._quiet_steps < REST_STEPS:
            return None
        base = forecast.options.index(best)
        ratios = (forecast.tokens_per_s / forecast.tokens_per_s[base]).tolist()
        durations = (forecast.seconds / forecast.seconds[base]).tolist()
        prices, returns = {}, {}
        for option, ratio, duration, doubt in zip(
            forecast.options, ratios, durations, forecast.doubt(best).tolist(), strict=True
        ):
            if option != best and option.k in choices:
                prices[option] = SWITCH_STEPS + PROBE_STEPS * duration * max(1 - ratio, 0.0)
                learnable = doubt**2 / math.hypot(doubt, noise / 3)
                hope = _expected_improvement(math.log(ratio), learnable)
                returns[option] = HORIZON_STEPS * hope / prices[option]
        if not prices:
            return None

        probe = max(returns, key=returns.__getitem__)
        if returns[probe] < 1:
            # At K=0 nothing else would show that the drafter has recovered, or that it is broken.
            probe = min(prices, key=prices.__getitem__)
            # The jitter keeps probes from locking on to a periodic load.
            overdue = self._quiet_steps * BUDGET > prices[probe] * self._random.uniform(1.5, 2.5)
            if best.k or not (overdue or undecided):
                return None
        self._credit -= prices[probe]
        self._quiet_steps = -PROBE_STEPS
        return probe


def _expected_improvement(mean: float, deviation: float) -> float:
    """E[max(X, 0)] for a normal X."""
    z = mean / deviation
    return mean * math.erfc(-z / math.sqrt(2)) / 2 + deviation * math.exp(-z * z / 2) / math.sqrt(math.tau)
