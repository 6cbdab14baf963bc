"""The result of simulating one deployment: its latencies and its cost."""

from dataclasses import dataclass

import numpy as np

from autoscale.simulation.deployment import Deployment, Service
from autoscale.simulation.latency import Latencies
from autoscale.simulation.traces import HOUR_S, TICK_S, Floats

NEVER_S = 1e6  # The wait of a request that is still queued when the trace ends.


@dataclass(frozen=True)
class SimulationResult:
    """The arrays have an entry for each tick."""

    service: Service
    arrived: Floats
    refused: Floats
    ready: Floats
    held: Floats
    pool_held: Floats
    k: Floats
    latencies: Latencies
    met: Floats
    """The share of the arrivals that were served within both latency targets."""

    @classmethod
    def of(cls, deployment: Deployment) -> "SimulationResult":
        service = deployment.service
        arrived, waiting, batches, ready, refused = np.array(list(zip(*deployment.ticks, strict=True)))
        latencies = Latencies.of(deployment.paces, batches.tolist(), _queue_s(arrived - refused, waiting))
        held = np.array(deployment.replica_set.held, float)
        pool_held = np.array(deployment.pool.replica_set.held, float) if deployment.pool else 0 * held
        k = np.array([pace.k for pace in deployment.paces])
        met = latencies.attainment(service.policy) * (1 - refused / np.where(refused, arrived, 1))
        return cls(service, arrived, refused, ready, held, pool_held, k, latencies, met)

    @property
    def attainment(self) -> float:
        return float(np.average(self.met, weights=self.arrived)) if self.arrived.any() else 1.0

    def attainment_after(self, seconds: float) -> float | None:
        later = slice(round(seconds / TICK_S), None)
        return (
            float(np.average(self.met[later], weights=self.arrived[later]))
            if self.arrived[later].any()
            else None
        )

    @property
    def replica_hours(self) -> float:
        return float(self.held.sum()) * TICK_S / HOUR_S

    @property
    def pool_hours(self) -> float:
        return float(self.pool_held.sum()) * TICK_S / HOUR_S

    @property
    def gpu_hours(self) -> float:
        return self.replica_hours * self.service.gpus_each + self.pool_hours


def _queue_s(arrived: Floats, waiting: Floats) -> Floats:
    """First come, first served: a request waits until as many have been admitted as had come with it."""
    come = arrived.cumsum()
    admitted = np.maximum.accumulate(come - waiting)
    ticks = np.arange(len(come), dtype=float)
    turn = np.interp(come - 1e-6, admitted, ticks, right=len(come) + NEVER_S / TICK_S)
    return np.where(waiting > 0, np.maximum(turn - ticks, 0) * TICK_S, 0.0)
