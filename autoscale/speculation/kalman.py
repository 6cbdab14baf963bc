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
        self.memory_steps = memory_steps

    def adopt(self, mean: Sequence[float]) -> None:
        """Take another replica's mean, unless it has the wrong size or implausible values."""
        if len(mean) == len(self.mean) and all(abs(value) < 50 for value in mean):
            self.mean = np.array(mean, dtype=float)
            self.covariance = self._prior * ADOPTED_VARIANCE
            self.adopted = True

    def age(self, steps: int) -> None:
        """The covariance grows back towards the prior's. The mean stays, since it is still the best guess."""
        kept = np.exp(-steps / 2 / self.memory_steps)
        self.covariance = self._prior + kept[:, None] * kept * (self.covariance - self._prior)

    def variance_of(self, slope: Floats) -> float:
        """The variance of `slope @ mean`."""
        return float(slope.dot(self.covariance).dot(slope))

    def covariance_of(self, slopes: Floats) -> Floats:
        """The covariance of `slopes @ mean`."""
        covariance: Floats = slopes @ self.covariance @ slopes.T
        return covariance

    def update(self, slope: Floats, error: float, noise: float) -> None:
        """Learn from a measurement that exceeded the prediction by `error`. `noise` is its variance."""
        cross_covariance = self.covariance.dot(slope)
        gain = cross_covariance / (slope.dot(cross_covariance) + noise)
        self.mean += gain * error
        self.covariance -= gain[:, None] * cross_covariance

    def update_many(self, slopes: Floats, errors: Floats, noises: Floats) -> None:
        cross_covariance = slopes @ self.covariance
        gain = np.linalg.solve(cross_covariance @ slopes.T + np.diag(noises), cross_covariance)
        self.mean += errors @ gain
        covariance = self.covariance - cross_covariance.T @ gain
        self.covariance = (covariance + covariance.T) / 2  # Rounding errors would make it asymmetric.
