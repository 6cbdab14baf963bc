"""Where a noisy load is, and where it is going. Readings may come at any interval."""

import math
from typing import NamedTuple

LEVEL_MEMORY_S = 30.0
SLOPE_MEMORY_S = 600.0
JITTER_MEMORY_S = 1800.0
USUAL_DOUBLING_S = 3600.0  # A morning's rise is slower than this, and a burst far faster.
SURPRISE = 5.0  # A reading this many jitters above the level is the start of a surge.


class Trend(NamedTuple):
    at_s: float
    level: float
    usual: float
    """The level without its bursts."""
    jitter: float
    """How far readings usually lie from the level, as a share of it."""
    slope_per_s: float = 0.0
    surge: float = 0.0
    """How far the last reading was above the level, if jitter cannot explain it."""

    def after(self, now_s: float, reading: float) -> "Trend":
        elapsed_s = now_s - self.at_s
        if elapsed_s <= 0:
            return self._replace(at_s=now_s)
        level = blend(self.level, reading, elapsed_s, LEVEL_MEMORY_S)
        slope = blend(self.slope_per_s, (level - self.level) / elapsed_s, elapsed_s, SLOPE_MEMORY_S)
        risen = max(self.usual * 2 ** min(elapsed_s / USUAL_DOUBLING_S, 10), level / 10)
        deviation, limit = (reading / self.level - 1 if self.level else 0.0), SURPRISE * self.jitter
        jitter = blend(self.jitter, min(abs(deviation), limit + 0.01), elapsed_s, JITTER_MEMORY_S)
        surge = reading - self.level if deviation > limit else 0.0
        return Trend(now_s, level, min(level, risen), jitter, slope, surge)

    def highest_within(self, seconds: float) -> float:
        """The level lags a rise by its memory, so a surge's lead over it tells how steep that is."""
        slope_per_s = max(self.slope_per_s, self.surge / LEVEL_MEMORY_S, 0.0)
        return self.level + slope_per_s * (seconds + LEVEL_MEMORY_S)


def follow(trend: Trend | None, now_s: float, reading: float) -> Trend:
    return trend.after(now_s, reading) if trend else Trend(now_s, reading, reading, jitter=0.1)


def blend(old: float, new: float, elapsed_s: float, memory_s: float) -> float:
    return new + (old - new) * math.exp(-max(elapsed_s, 0.0) / memory_s)
