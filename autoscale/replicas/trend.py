"""Where a noisy load is, and where it is going: Holt's smoothing, for readings at any interval."""

import math
from typing import NamedTuple

LEVEL_MEMORY_S = 30.0
SLOPE_MEMORY_S = 600.0
USUAL_DOUBLING_S = 3600.0  # A morning's rise is slower than this, and a burst far faster.


class Trend(NamedTuple):
    at_s: float
    level: float
    usual: float
    """The level without its bursts."""
    slope_per_s: float = 0.0

    @classmethod
    def first(cls, now_s: float, reading: float) -> "Trend":
        return cls(now_s, reading, reading)

    def after(self, now_s: float, reading: float) -> "Trend":
        elapsed_s = now_s - self.at_s
        if elapsed_s <= 0:
            return self._replace(at_s=now_s)
        level = blend(self.level, reading, elapsed_s, LEVEL_MEMORY_S)
        slope = blend(self.slope_per_s, (level - self.level) / elapsed_s, elapsed_s, SLOPE_MEMORY_S)
        risen = max(self.usual * 2 ** min(elapsed_s / USUAL_DOUBLING_S, 10), level / 10)
        return Trend(now_s, level, min(level, risen), slope)

    def highest_within(self, seconds: float) -> float:
        """The level lags the readings by its memory, so that is added."""
        return self.level + max(self.slope_per_s, 0.0) * (seconds + LEVEL_MEMORY_S)


def blend(old: float, new: float, elapsed_s: float, memory_s: float) -> float:
    return new + (old - new) * math.exp(-max(elapsed_s, 0.0) / memory_s)
