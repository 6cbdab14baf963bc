"""The state of a Kalman filter: a mean and its covariance."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

ADOPTED_VARIANCE = 1 / 16  # The share of the prior's variance that is left in another replica's mean.


class KalmanState:
    def __init__(self, mean: Floats, covariance: Floats, memory_steps: Floats) -> None:
        self.mean = mean
        self.covariance = covariance.copy()
        self.adopted = False
        self._prior = covariance
        self._memory_steps = memory_steps

    def adopt(self, mean: Sequence[float]) -> None:
        """Take another's mean, unless it has the wrong size or is out of all reason."""
        if len(mean) == len(self.mean) and all(abs(value) < 50 for value in mean):
            self.mean = np.array(mean, dtype=float)
            self.covariance = self._prior * ADOPTED_VARIANCE
            self.adopted = True

    def age(self, steps: int) -> None:
        """The covariance grows back towards the prior's. The mean stays, since it is still the best guess."""
        kept = np.exp(-steps / 2 / self._memory_steps)
        self.covariance = self._prior + kept[:, None] * kept * (self.covariance - self._prior)

    def variance_of(self, slope: Floats) -> float:
        """The variance of `slope @ mean`."""
        return float(slope.dot(self.covariance).dot(slope))

    def covariance_of(self, slopes: Floats) -> Floats:
        """The covariance of `slopes @ mean`."""
        covariance: Floats = slopes @ self.covariance @ slopes.T
        return covariance

    def update(self, slope: Floats, error: float, noise: float) -> None:
        """A measurement of `slope @ mean`, with variance `noise`, exceeded it by `error`."""
        leverage = self.covariance.dot(slope)
        gain = leverage / (slope.dot(leverage) + noise)
        self.mean += gain * error
        self.covariance -= gain[:, None] * leverage

    def update_many(self, slopes: Floats, errors: Floats, noises: Floats) -> None:
        leverage = slopes @ self.covariance
        gain = np.linalg.solve(leverage @ slopes.T + np.diag(noises), leverage)
        self.mean += errors @ gain
        covariance = self.covariance - leverage.T @ gain
        self.covariance = (covariance + covariance.T) / 2  # Rounding would otherwise compound.
