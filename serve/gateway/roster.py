"""What one gateway knows of a model's replicas: which are well, and how full each is."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from serve.admission import has_room
from serve.frames import Admission

FRESH_S = 1.0
SHUN_S = 5.0


class _Reading(NamedTuple):
    others: int
    """What the replica held beyond this gateway's own count."""
    limit: int
    at_s: float


class Roster:
    def __init__(self, listed: Callable[[], Collection[str]]) -> None:
        self.listed = listed
        self._own: Counter[str] = Counter()
        self._readings: dict[str, _Reading] = {}
        self._shunned_until: dict[str, float] = {}

    def well(self) -> list[str]:
        now, listed = time.monotonic(), self.listed()
        for known in (self._readings, self._shunned_until):
            for gone in known.keys() - listed:
                del known[gone]
        return [replica for replica in listed if self._shunned_until.get(replica, 0) <= now]

    def load(self, replica: str) -> int:
        reading = self._fresh(replica)
        return max(self._own[replica] + (reading.others if reading else 0), 0)

    def has_room(self, replica: str, sequences: int) -> bool:
        """A guess, which spares a full replica the asking."""
        reading = self._fresh(replica)
        return not reading or has_room(self.load(replica), reading.limit, sequences)

    def count(self, replica: str, sequences: int) -> None:
        self._own[replica] += sequences
        if not self._own[replica]:
            del self._own[replica]

    def heard(self, replica: str, admission: Admission) -> None:
        self._readings[replica] = _Reading(
            admission.held - self._own[replica], admission.limit, time.monotonic()
        )

    def shun(self, replica: str, for_good: bool) -> None:
        """Serve takes seconds to strike a dead replica from its list."""
        self._shunned_until[replica] = math.inf if for_good else time.monotonic() + SHUN_S

    def _fresh(self, replica: str) -> _Reading | None:
        reading = self._readings.get(replica)
        return reading if reading and time.monotonic() - reading.at_s < FRESH_S else None
