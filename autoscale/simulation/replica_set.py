"""A simulated deployment's replicas, which take time to start and to drain."""

import math
from collections import deque

from autoscale.simulation.traces import TICK_S


class ReplicaSet:
    def __init__(self, ready: int, start_s: float) -> None:
        self.ready = ready
        self.held: list[int] = []
        """For each tick so far, the replicas that held GPUs: with those that were starting or draining."""
        self._start_ticks = math.ceil(start_s / TICK_S)
        self._starting: deque[int] = deque()  # The tick at which each will be ready.
        self._draining = 0

    @property
    def asked(self) -> int:
        return self.ready + len(self._starting)

    def resize(self, count: int) -> None:
        """As in Serve, replicas that are still starting go first. A running one takes a tick to drain."""
        self._starting.extend([len(self.held) + self._start_ticks] * (count - self.asked))
        while self._starting and self.asked > count:
            self._starting.pop()
        if count < self.ready:
            self._draining, self.ready = self.ready - count, count

    def advance(self) -> None:
        while self._starting and self._starting[0] <= len(self.held):
            self._starting.popleft()
            self.ready += 1
        self.held.append(self.asked + self._draining)
        self._draining = 0
