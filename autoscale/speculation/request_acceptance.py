"""Each request's acceptance relative to the batch's, so that hard requests can get shorter drafts."""

import math
from collections.abc import Sequence
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from autoscale.speculation.acceptance import Counts
from autoscale.speculation.kalman import Floats

MEMORY_STEPS = 60  # The estimate for a request without drafts decays to the average, so it is tried again.


class RequestAcceptance:
    """Decaying counts of each request's reached and accepted tokens. Column 0 is for unknown requests."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self._free: list[int] = []
        self._counts: Floats = np.zeros((2, 1))
        self._last: tuple[Sequence[str], NDArray[np.intp]] | None = None

    def add(self, requests: Sequence[str]) -> None:
        self._counts[:, self._free] = 0
        for request in sorted(set(requests).difference(self._columns)):
            if not self._free:
                size = self._counts.shape[1]
                self._free.extend(range(size, 2 * size))
                self._counts = np.hstack([self._counts, np.zeros_like(self._counts)])
            self._columns[request] = self._free.pop()
            self._last = None

    def forget(self, request: str) -> None:
        if column := self._columns.pop(request, 0):
            self._free.append(column)
            self._last = None

    def age(self, steps: int) -> None:
        self._counts *= math.exp(-steps / MEMORY_STEPS)

    def record(self, batches: Sequence[Sequence[str]], verified: Counts, accepted: Counts) -> None:
        """Only added requests are counted, so that a late step cannot revive a forgotten one."""
        columns = np.concatenate([self._find(requests) for requests in batches])
        size = self._counts.shape[1]
        self._counts[0] += np.bincount(columns, np.minimum(verified, accepted + 1), size)
        self._counts[1] += np.bincount(columns, accepted, size)
        self._counts[:, 0] = 0

    def relative(self, requests: Sequence[str]) -> Floats | None:
        """Each request's acceptance over the batch's, or None if chance explains their differences."""
        reached, accepted = self._counts[:, self._find(requests)]
        total, tried = reached.sum(), np.count_nonzero(reached > 1)
        if tried < 2 or not 0.01 < (mean := accepted.sum() / total) < 0.99:
            return None
        # Empirical Bayes: the variance beyond binomial noise says how far to trust a request's own counts.
        spread = ((accepted - mean * reached) ** 2 / (reached + 1e-9)).sum() / (mean * (1 - mean))
        excess = (spread - tried) / total
        if excess < 0.03:
            return None
        weight = max(1 / excess - 1, 1.0)
        relative: Floats = (accepted / mean + weight) / (reached + weight)
        return relative

    def _find(self, requests: Sequence[str]) -> NDArray[np.intp]:
        if self._last is None or self._last[0] != requests:
            columns = map(self._columns.get, requests, repeat(0))
            self._last = requests, np.fromiter(columns, np.intp, len(requests))
        return self._last[1]
