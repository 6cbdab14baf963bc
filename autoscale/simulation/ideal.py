"""What a trace would cost if replicas started at once, came in fractions and were always just enough."""

import numpy as np

from autoscale.simulation.deployment import Service
from autoscale.simulation.engine import finished_per_s
from autoscale.simulation.latency import GOAL, Latencies
from autoscale.simulation.traces import HOUR_S, TICK_S, Floats


def ideal_replica_hours(service: Service) -> float | None:
    """Raises a penalty on missed targets until the cheapest batch at each acceptance meets the goal."""
    trace = service.trace
    by_acceptance: dict[float | None, float] = {None: float(trace.requests_per_s.sum())}
    if trace.acceptance is not None:
        levels = trace.acceptance.round(2)
        by_acceptance = {
            float(each): trace.requests_per_s[levels == each].sum() for each in np.unique(levels)
        }
    requests = TICK_S * np.array(list(by_acceptance.values()))
    costs_s, misses = np.array([_curves(service, each) for each in by_acceptance]).transpose(1, 0, 2)
    for price_s in np.geomspace(1e-4, 1e5, 3000):
        chosen = np.arange(len(requests)), (costs_s + price_s * misses).argmin(axis=1)
        if requests @ misses[chosen] <= (1 - GOAL) * requests.sum():
            return float(requests @ costs_s[chosen]) / HOUR_S
    return None


def _curves(service: Service, acceptance: float | None) -> tuple[Floats, Floats]:
    """By batch: the replica-seconds that a request costs, and its chance of a miss."""
    engine = service.engine
    batches = np.geomspace(0.05, engine.max_batch, 1000).tolist()
    paces = [engine.pace(batch, acceptance) for batch in batches]
    rates = np.array(
        [finished_per_s(engine, pace, batch) for pace, batch in zip(paces, batches, strict=True)]
    )
    return 1 / rates, 1 - Latencies.of(paces, batches).attainment(service.policy)
