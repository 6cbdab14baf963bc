"""What `specfleet simulate` reports. These are the fields of its JSON."""

from dataclasses import dataclass

from autoscale.simulation.engine import Lengths
from autoscale.simulation.latency import Latency
from autoscale.simulation.outcome import SimulationResult
from autoscale.simulation.traces import HOUR_S, TICK_S, Floats
from autoscale.simulation.tuning import Tuned
from cluster.bench.figures import Percentiles
from cluster.simulate.calibration import CalibrationCheck

STARTS_TO_SETTLE = 2


@dataclass(frozen=True)
class ModelFigures:
    model: str
    hours: float
    requests: int
    refused: int
    """How many requests found every queue full."""
    peak_requests_per_s: float
    first_token_target_ms: float
    per_token_target_ms: float
    attainment: float
    first_token_s: Percentiles | None
    per_token_s: Percentiles | None
    fewest_replicas: int
    most_replicas: int
    replica_hours: float
    pool_hours: float
    gpu_hours: float
    """Including the pool's."""
    start_s: float
    attainment_after_start: float | None
    """Leaves out the first `start_s` of a trace, which has no earlier load to size the fleet by."""

    @classmethod
    def of(cls, outcome: SimulationResult) -> "ModelFigures":
        service, policy = outcome.service, outcome.service.policy
        return cls(
            model=service.name,
            hours=len(outcome.arrived) * TICK_S / HOUR_S,
            requests=round(outcome.arrived.sum()),
            refused=round(outcome.refused.sum()),
            peak_requests_per_s=float(service.trace.requests_per_s.max()),
            first_token_target_ms=policy.first_token_ms,
            per_token_target_ms=policy.per_token_ms,
            attainment=outcome.attainment,
            first_token_s=_percentiles(outcome.latencies.first_token, outcome.arrived - outcome.refused),
            per_token_s=_percentiles(outcome.latencies.per_token, outcome.arrived - outcome.refused),
            fewest_replicas=int(outcome.held.min()),
            most_replicas=int(outcome.held.max()),
            replica_hours=outcome.replica_hours,
            pool_hours=outcome.pool_hours,
            gpu_hours=outcome.gpu_hours if service.gpus_each else 0.0,
            start_s=(start_s := STARTS_TO_SETTLE * policy.replica_start_s),
            attainment_after_start=outcome.attainment_after(start_s),
        )


@dataclass(frozen=True)
class RayComparison:
    ours: Tuned
    ray_default: Tuned
    ray_default_target_only: Tuned
    """With `target_ongoing_requests` tuned, and all else as Ray ships it."""
    ideal_replica_hours: float | None
    saving: float | None
    """The share of Ray's replica-hours that our policy saves. None unless both reach the goal."""


@dataclass(frozen=True)
class Run:
    trace: str
    models: list[ModelFigures]
    against_ray: RayComparison | None


@dataclass(frozen=True)
class Simulation:
    simulated: bool
    engine: str
    lengths: Lengths
    runs: list[Run]
    calibration_checks: list[CalibrationCheck]


def _percentiles(latency: Latency, arrived: Floats) -> Percentiles | None:
    if not arrived.any():
        return None
    return Percentiles(*(latency.quantile_s(share, arrived) for share in (0.5, 0.9, 0.99)))
