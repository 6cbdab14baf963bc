"""One model's simulated replicas. They share its requests evenly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoscale.replicas import LoadReport, ReplicaCounts
from autoscale.simulation.engine import Pace, SimulatedEngine, finished_per_s, report_of
from autoscale.simulation.pool import SimulatedPool
from autoscale.simulation.replica_set import ReplicaSet
from autoscale.simulation.traces import TICK_S, TrafficTrace
from configs.schema.policy import Policy

READING_NOISE = 0.03  # In a reported time per token.


@dataclass(frozen=True)
class Service:
    name: str
    engine: SimulatedEngine
    gpus_each: int
    policy: Policy
    trace: TrafficTrace
    pool_busy: Callable[[float, float], float] | None = None
    """If the drafter is separate: the pool replicas that one target keeps busy, by its batch and K."""
    pool_policy: Policy | None = None
    """If left out, the pool follows its load within the model's own bounds."""
    places: float = math.inf
    """How many requests a replica holds, running or waiting. Further ones are refused."""

    @property
    def pool_rules(self) -> Policy:
        least = min(self.policy.min_replicas, 1)
        return self.pool_policy or self.policy.model_copy(update={"min_replicas": least, "schedule": ()})


class Tick(NamedTuple):
    arrived: float
    waiting: float
    batch: float
    ready: int
    refused: float


class Deployment:
    def __init__(self, service: Service, replicas: int, pool_replicas: int, seed: int) -> None:
        self.service = service
        self.ticks: list[Tick] = []
        self.paces: list[Pace] = []
        self.ongoing = 0.0
        self.replica_set = ReplicaSet(replicas, service.policy.replica_start_s)
        self.pool = SimulatedPool(service.pool_rules, pool_replicas) if service.pool_busy else None
        self._batch = 0.0
        rates, acceptance = service.trace.requests_per_s, service.trace.acceptance
        random = np.random.default_rng(seed)
        # The flow is the expected one, and `Latencies` allows for its unevenness. The policy sees a count.
        self._expected: list[float] = (rates * TICK_S).tolist()
        self._counted: list[int] = random.poisson(rates * TICK_S).tolist()
        self._noise: list[float] = random.lognormal(0, READING_NOISE, len(rates)).tolist()
        self._acceptance = [None] * len(rates) if acceptance is None else acceptance.round(2).tolist()

    @property
    def replicas(self) -> ReplicaCounts:
        return ReplicaCounts(
            self.replica_set.asked, self.replica_set.ready, 0.0 if self.replica_set.ready else self.ongoing
        )

    def report(self) -> LoadReport | None:
        """The mean of what the replicas would say of the last tick."""
        last, now = self.ticks[-1], len(self.ticks) - 1
        if not last.ready:
            return None
        arrivals_per_s = self._counted[now] / TICK_S / last.ready
        exact = report_of(
            self.service.engine, self.paces[-1], arrivals_per_s, last.batch, last.waiting / last.ready
        )
        return exact._replace(per_token_s=exact.per_token_s * self._noise[now])

    def resize(self, count: int) -> None:
        if count < self.replica_set.ready:  # Those that go finish what they are running.
            self.ongoing = self.ticks[-1].waiting + self._batch * count
        self.replica_set.resize(count)

    def advance(self) -> None:
        self.replica_set.advance()
        now, engine, ready = len(self.ticks), self.service.engine, self.replica_set.ready
        arrived = self._expected[now] if ready else self._counted[now]
        pace = engine.pace(self._batch, self._acceptance[now])
        if self.pool and self.service.pool_busy:
            pace = pace.drafted_for(self.pool.advance(ready * self.service.pool_busy(self._batch, pace.k)))
        self.ongoing += arrived
        self._batch, waiting, refused = 0.0, self.ongoing, 0.0
        if ready:
            each = _left_after_tick(engine, pace, self.ongoing / ready)
            refused = min(max(each - self.service.places, 0) * ready, arrived)
            each -= refused / ready
            self._batch = min(each, engine.max_batch)
            self.ongoing, waiting = each * ready, (each - self._batch) * ready
        self.ticks.append(Tick(arrived, waiting, self._batch, ready, refused))
        self.paces.append(pace)


def _left_after_tick(engine: SimulatedEngine, pace: Pace, requests: float) -> float:
    """Solves `left + TICK_S * finished_per_s(left) = requests`, which is stable however short answers are."""
    if (left := requests - TICK_S * finished_per_s(engine, pace, engine.max_batch)) >= engine.max_batch:
        return left
    linear = pace.alone_s + TICK_S / engine.lengths.answer - pace.crowding_s * requests
    root = math.sqrt(linear**2 + 4 * pace.crowding_s * pace.alone_s * requests)
    return (root - linear) / (2 * pace.crowding_s)
