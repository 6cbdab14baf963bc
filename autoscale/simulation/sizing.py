"""The fewest replicas that carry a steady load: enough for the latency targets, and for the policy."""

from bisect import bisect_left
from dataclasses import dataclass

from autoscale.replicas import Memory, ReplicaCounts, decide
from autoscale.simulation.engine import Pace, SimulatedEngine, report_of, steady_batch
from autoscale.simulation.latency import GOAL, Latencies
from configs.schema.policy import MAX_REPLICAS, Policy


@dataclass(frozen=True)
class Sizing:
    replicas: int
    batch: float
    pace: Pace
    attainment: float


def sized(
    engine: SimulatedEngine, policy: Policy, requests_per_s: float, acceptance: float | None = None
) -> Sizing | None:
    """None if no number of replicas meets the targets. The policy's bounds and delays do not count."""
    unbounded = policy.model_copy(
        update={"min_replicas": 1, "max_replicas": MAX_REPLICAS + 1, "schedule": (), "scale_up_delay_s": 0}
    )

    def enough(count: int) -> Sizing | None:
        batch = steady_batch(engine, requests_per_s / count, acceptance)
        if batch is None:
            return None
        pace = engine.pace(batch, acceptance)
        report = report_of(engine, pace, requests_per_s / count, batch, 0)
        wanted = decide(unbounded, Memory(), 0, ReplicaCounts(count, count), report).replicas
        attainment = float(Latencies.of([pace], [batch]).attainment(policy)[0])
        return Sizing(count, batch, pace, attainment) if wanted <= count and attainment >= GOAL else None

    most = 1
    while not enough(most):
        if most == MAX_REPLICAS:
            return None
        most = min(2 * most, MAX_REPLICAS)
    return enough(bisect_left(range(most), True, lo=most // 2 + 1, key=lambda count: bool(enough(count))))
