"""Exploration: when to try a plan that is predicted to be slower, in case the prediction is wrong."""

import math
import random
from collections.abc import Collection
from typing import NamedTuple

from autoscale.speculation.forecast import Forecast, Option

MIN_STEPS, MAX_STEPS = 2, 6  # A probe's length. One that loses little in each step runs longer.
REST_STEPS = 3  # The pause between probes, because a step's results arrive a few steps late.
HORIZON_STEPS = 200  # How long a discovery is expected to stay useful.
BUDGET = 0.01  # The share of time that probes may lose.
SAVINGS_STEPS = 3.0  # The initial budget, and the most that is saved up unless a probe needs more.
SWITCH_STEPS = 0.3  # Charged on every probe, so that equally good options are not probed for ever.
AUDIT_SHARE = 0.004  # The share of time for trying every K in turn, since a model can be sure and wrong.
RECOVERY_SHARE = (
    0.007  # The share for drafting at K=0, where nothing else shows that a drafter has recovered.
)
TIMING_SHARE = 0.007  # The largest share for timing K=0, so that the gain over it can be reported.
TIMING_STEPS, TIMING_REST_STEPS = 5, 32


class Probe(NamedTuple):
    option: Option
    steps: int
    cost: float


class Prober:
    """Spends a small budget, counted in steps of the best plan, on the probes that promise most."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._credit = self._savings = SAVINGS_STEPS
        self._step = 0
        self._rest_until = 0
        self._next_timing = TIMING_REST_STEPS
        self._threshold = 1.0
        self._last_draft = 0
        self._last_used: dict[int, int] = {}

    def tick(self, k: int) -> None:
        self._credit = min(self._credit + BUDGET, self._savings)
        self._step += 1
        self._last_used[k] = self._step
        if k:
            self._last_draft = self._step

    @property
    def may_time_k_0(self) -> bool:
        return self._step >= max(self._next_timing, self._rest_until)

    def time_k_0(self, forecast: Forecast, best: Option, needed: bool) -> int:
        """How many steps to run at K=0 now."""
        self._next_timing = self._step + TIMING_REST_STEPS
        if not needed:
            return 0
        base, rates, seconds = forecast.options.index(best), forecast.tokens_per_s, forecast.seconds
        cost = TIMING_STEPS * float(seconds[0] / seconds[base] * max(1 - rates[0] / rates[base], 0))
        self._credit -= cost
        self._rest_until = self._step + TIMING_STEPS + REST_STEPS
        self._next_timing += round(cost / TIMING_SHARE)
        return TIMING_STEPS

    def pick(
        self,
        forecast: Forecast,
        best: Option,
        choices: Collection[int],
        noise: float,
        wake_s: float,
        undecided: bool,
        useless: bool = False,
    ) -> Probe | None:
        """The best probe for its cost, if any. A `useless` drafter is only probed for recovery."""
        if self._credit <= 0 or self._step < self._rest_until:
            return None
        base = forecast.options.index(best)
        ratios = (forecast.tokens_per_s / forecast.tokens_per_s[base]).tolist()
        durations = (forecast.seconds / forecast.seconds[base]).tolist()
        overhead = max(SWITCH_STEPS, wake_s / forecast.seconds.item(base))
        probes, values = [], {}
        for option, ratio, duration, deviation in zip(
            forecast.options, ratios, durations, forecast.deviation(best).tolist(), strict=True
        ):
            if option != best and option.k in choices:
                loss = duration * max(1 - ratio, 1e-3)
                steps = max(MIN_STEPS, min(int(overhead / loss), MAX_STEPS))
                probes.append(probe := Probe(option, steps, overhead + steps * loss))
                learnable = deviation**2 / math.hypot(deviation, noise / 3)
                value = HORIZON_STEPS * _expected_improvement(math.log(ratio), learnable)
                value += AUDIT_SHARE / len(choices) * (self._step - self._last_used.get(option.k, 0))
                values[probe] = 0.0 if useless and not best.k else value
        if not probes:
            return None
        if not best.k:
            cheapest = min(probes, key=lambda probe: probe.cost)
            values[cheapest] += (
                cheapest.cost if undecided else RECOVERY_SHARE * (self._step - self._last_draft)
            )

        probe = max(probes, key=lambda probe: values[probe] / probe.cost)
        self._savings = max(SAVINGS_STEPS, overhead)
        if values[probe] < probe.cost * self._threshold or self._credit < overhead:
            return None
        self._threshold = self._random.uniform(0.8, 1.0)  # Keeps probes from locking on to a periodic load.
        self._credit -= probe.cost
        self._rest_until = self._step + probe.steps + REST_STEPS
        return probe


def _expected_improvement(mean: float, deviation: float) -> float:
    """E[max(X, 0)] for a normal X."""
    z = mean / deviation
    return mean * math.erfc(-z / math.sqrt(2)) / 2 + deviation * math.exp(-z * z / 2) / math.sqrt(math.tau)
