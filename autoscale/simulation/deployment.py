"""One model's simulated replicas. They share its requests evenly, and take time to start and to drain."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autoscale.replicas import Replicas, Report
from autoscale.simulation.engine import Engine, Pace, finished_per_s, report_of
from autoscale.simulation.traces import TICK_S, Trace
from configs.policy import Policy

READING_NOISE = 0.03  # In a reported time per token.


@dataclass(frozen=True)
class Service:
    name: str
    engine: Engine
    gpus_each: int
    policy: Policy
    trace: Trace


class Tick(NamedTuple):
    arrived: float
    waiting: float
    batch: float
    ready: int
    held: int
    """Replicas that occupy GPUs: with those that are starting or draining."""


class Deployment:
    def __init__(self, service: Service, replicas: int, seed: int) -> None:
        self.service = service
        self.ticks: list[Tick] = []
        self.paces: list[Pace] = []
        self.ongoing = 0.0
        self._ready = replicas
        self._starting: deque[int] = deque()  # The tick at which each will be ready.
        self._draining = 0
        self._batch = 0.0
        rates, acceptance = service.trace.requests_per_s, service.trace.acceptance
        random = np.random.default_rng(seed)
        # The flow is the expected one, and `Latencies` allows for its unevenness. The policy sees a count.
        self._expected: list[float] = (rates * TICK_S).tolist()
        self._counted: list[int] = random.poisson(rates * TICK_S).tolist()
        self._noise: list[float] = random.lognormal(0, READING_NOISE, len(rates)).tolist()
        self._acceptance = [None] * len(rates) if acceptance is None else acceptance.round(2).tolist()

    @property
    def replicas(self) -> Replicas:
        return Replicas(self._ready + len(self._starting), self._ready, 0.0 if self._ready else self.ongoing)

    def report(self) -> Report | None:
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
        """As in Serve, replicas that are still starting go first. A running one finishes what it has."""
        ready_at = len(self.ticks) + math.ceil(self.service.policy.replica_start_s / TICK_S)
        self._starting.extend([ready_at] * (count - self._ready - len(self._starting)))
        while self._starting and self._ready + len(self._starting) > count:
            self._starting.pop()
        if count < self._ready:
            self._draining, self._ready = self._ready - count, count
            self.ongoing = self.ticks[-1].waiting + self._batch * count

    def advance(self) -> None:
        now, engine = len(self.ticks), self.service.engine
        while self._starting and self._starting[0] <= now:
            self._starting.popleft()
            self._ready += 1
        arrived = self._expected[now] if self._ready else self._counted[now]
        pace = engine.pace(self._batch, self._acceptance[now])
        self.ongoing += arrived
        self._batch, waiting = 0.0, self.ongoing
        if self._ready:
            each = _left_after_tick(engine, pace, self.ongoing / self._ready)
            self._batch = min(each, engine.max_batch)
            self.ongoing, waiting = each * self._ready, (each - self._batch) * self._ready
        held = self._ready + len(self._starting) + self._draining
        self._draining = 0
        self.ticks.append(Tick(arrived, waiting, self._batch, self._ready, held))
        self.paces.append(pace)


def _left_after_tick(engine: Engine, pace: Pace, requests: float) -> float:
    """Solves `left + TICK_S * finished_per_s(left) = requests`, which is stable however short answers are."""
    if (left := requests - TICK_S * finished_per_s(engine, pace, engine.max_batch)) >= engine.max_batch:
        return left
    linear = pace.alone_s + TICK_S / engine.lengths.answer - pace.crowding_s * requests
    root = math.sqrt(linear**2 + 4 * pace.crowding_s * pace.alone_s * requests)
    return (root - linear) / (2 * pace.crowding_s)
