"""Traffic over time, and the built-in traces. They are synthetic, and fixed by their seed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from autoscale.replicas import WINDOW_S
from autoscale.simulation.engine import Lengths

Floats = NDArray[np.float64]

TICK_S = WINDOW_S
HOUR_S = 3600.0
MONDAY = datetime(2024, 1, 1)
_DAY = np.arange(0, 24 * HOUR_S, TICK_S)


@dataclass(frozen=True)
class TrafficTrace:
    """One entry for each tick."""

    requests_per_s: Floats
    acceptance: Floats | None = None
    """The chance that a draft token is accepted, once those before it are. None: the drafter's usual."""
    start: datetime = MONDAY
    """For schedules. Without a zone, it is in the policy's."""
    lengths: Lengths | None = None
    """Of its mean request, if it tells."""

    def peak_per_s(self, window_s: float) -> float:
        """The mean rate of its busiest stretch of this length."""
        ticks = min(round(window_s / TICK_S), len(self.requests_per_s))
        return float(np.convolve(self.requests_per_s, np.ones(ticks) / ticks, "valid").max())


def steady(peak_per_s: float, seed: int) -> TrafficTrace:
    """An hour at one rate."""
    return TrafficTrace(np.full(int(HOUR_S / TICK_S), peak_per_s))


def daily(peak_per_s: float, seed: int) -> TrafficTrace:
    """A quiet night, a morning and an afternoon peak, and a wander of 4% that lasts about five minutes."""
    hours = (0, 3, 5, 7, 9, 11, 13, 15, 18, 21, 24)
    shares = (0.35, 0.2, 0.2, 0.4, 0.85, 1.0, 0.85, 1.0, 0.7, 0.55, 0.35)
    kept = math.exp(-TICK_S / 300)
    wander = np.random.default_rng([seed, 0]).normal(0, 0.04 * math.sqrt(1 - kept**2), len(_DAY))
    for tick in range(1, len(wander)):
        wander[tick] += kept * wander[tick - 1]
    return TrafficTrace(peak_per_s * np.interp(_DAY / HOUR_S, hours, shares) * np.exp(wander))


def bursty(peak_per_s: float, seed: int) -> TrafficTrace:
    """Half the daily load, and 16 bursts to 1.5 to 3 times that, rising in 1 to 5 minutes for 5 to 20."""
    random = np.random.default_rng([seed, 1])
    factor = np.ones(len(_DAY))
    for start_s in random.uniform(0, _DAY[-1], 16):
        ramp_s, hold_s, height = random.uniform(60, 300), random.uniform(300, 1200), random.uniform(1.5, 3)
        corners = np.cumsum((start_s, ramp_s, hold_s, ramp_s))
        factor = np.maximum(factor, np.interp(_DAY, corners, (1, height, height, 1)))
    return TrafficTrace(daily(peak_per_s / 2, seed).requests_per_s * factor)


def shifting(peak_per_s: float, seed: int) -> TrafficTrace:
    """The daily load. Every 1 to 3 hours, acceptance moves within ten minutes among 0.9, 0.7 and 0.5."""
    random = np.random.default_rng([seed, 2])
    starts_s = np.cumsum(random.uniform(HOUR_S, 3 * HOUR_S, 24)) - HOUR_S
    levels = np.array((0.9, 0.7, 0.5))[np.cumsum(random.integers(1, 3, 25)) % 3]
    corners = np.column_stack([starts_s, starts_s + 600]).ravel()
    return TrafficTrace(
        daily(peak_per_s, seed).requests_per_s, np.interp(_DAY, corners, levels.repeat(2)[1:-1])
    )


BUILT_IN: dict[str, Callable[[float, int], TrafficTrace]] = {
    trace.__name__: trace for trace in (daily, bursty, shifting, steady)
}
