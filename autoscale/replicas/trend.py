"""Smooths a noisy load and forecasts it. Readings may come at any interval."""

import math
from typing import NamedTuple

LEVEL_MEMORY_S = 30.0
SLOPE_MEMORY_S = 600.0
JITTER_MEMORY_S = 1800.0
USUAL_DOUBLING_S = 3600.0  # A morning's rise is slower than this, and a burst far faster.
SURPRISE = 4.0  # A reading this many jitters above the level is the start of a surge.
LARGEST_SURGE = 2.0  # Times the reading. A step in the load looks like an endless rise at first.


class Trend(NamedTuple):
    at_s: float
    level: float
    usual: float
    """The level without its bursts."""
    jitter: float = 0.1
    """How far readings usually lie from the level, as a share of it."""
    slope_per_s: float = 0.0
    surge: float = 0.0
    """How far the last reading was above the level, if chance cannot explain it."""

    def highest_within(self, seconds: float) -> float:
        """Forecasts the peak load. The level lags by LEVEL_MEMORY_S, so a surge above it gives a slope."""
        ahead_s = seconds + LEVEL_MEMORY_S
        surging = min(
            self.level + self.surge / LEVEL_MEMORY_S * ahead_s, LARGEST_SURGE * (self.level + self.surge)
        )
        return max(self.level + self.slope_per_s * ahead_s, surging)


def follow(trend: Trend | None, now_s: float, reading: float, noise: float) -> Trend:
    """`noise` is the standard deviation that the reading is known to have, at the least."""
    if trend is None:
        return Trend(now_s, level=reading, usual=reading)
    elapsed_s = now_s - trend.at_s
    if elapsed_s <= 0:
        return trend._replace(at_s=now_s)
    level = blend(trend.level, reading, elapsed_s, LEVEL_MEMORY_S)
    slope = blend(trend.slope_per_s, (level - trend.level) / elapsed_s, elapsed_s, SLOPE_MEMORY_S)
    risen = max(trend.usual * 2 ** min(elapsed_s / USUAL_DOUBLING_S, 10), level / 10)
    lead, limit = reading - trend.level, SURPRISE * max(trend.jitter * trend.level, noise)
    deviation = min(abs(lead), limit) / (max(trend.level, reading) or 1)
    jitter = blend(trend.jitter, deviation, elapsed_s, JITTER_MEMORY_S)
    return Trend(
        now_s, level, min(level, risen), jitter, slope, surge=reading - level if lead > limit else 0.0
    )


def blend(old: float, new: float, elapsed_s: float, memory_s: float) -> float:
    return new + (old - new) * math.exp(-max(elapsed_s, 0.0) / memory_s)
