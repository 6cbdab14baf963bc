"""Where a noisy load is, and where it is going: Holt's smoothing, for readings at any interval."""

import math
from typing import NamedTuple

LEVEL_MEMORY_S = 30.0
SLOPE_MEMORY_S = 600.0


class Trend(NamedTuple):
    at_s: float
    level: float
    slope_per_s: float = 0.0

    def after(self, now_s: float, reading: float) -> "Trend":
        elapsed_s = now_s - self.at_s
        if elapsed_s <= 0:
            return self._replace(at_s=now_s)
        level = blend(self.level, reading, elapsed_s, LEVEL_MEMORY_S)
        slope = blend(self.slope_per_s, (level - self.level) / elapsed_s, elapsed_s, SLOPE_MEMORY_S)
        return Trend(now_s, level, slope)

    def highest_within(self, seconds: float) -> float:
        """The level lags the readings by its memory, so that is added."""
        return self.level + max(self.slope_per_s, 0.0) * (seconds + LEVEL_MEMORY_S)


def blend(old: float, new: float, elapsed_s: float, memory_s: float) -> float:
    return new + (old - new) * math.exp(-max(elapsed_s, 0.0) / memory_s)
