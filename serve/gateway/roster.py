"""What one gateway knows of a model's replicas: which are well, and how full each is."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from serve.protocol.admission import Occupancy
from serve.protocol.frames import Admission, Call, Capacity

FRESH_S = 1.0
SHUN_S = 5.0


@dataclass
class _Replica:
    own: Occupancy = field(default_factory=Occupancy)
    """This gateway's requests."""
    capacity: Capacity | None = None
    others: int = 0
    """The further places that were held when it last answered."""
    heard_s: float = -math.inf
    shunned_until_s: float = 0.0

    @property
    def other_places(self) -> int:
        return max(self.others, 0) if time.monotonic() - self.heard_s < FRESH_S else 0


class Roster:
    def __init__(self, listed: Callable[[], Collection[str]]) -> None:
        self.listed = listed
        self._replicas: defaultdict[str, _Replica] = defaultdict(_Replica)

    def well(self) -> list[str]:
        now, listed = time.monotonic(), self.listed()
        for gone in self._replicas.keys() - listed:
            del self._replicas[gone]
        return [replica for replica in listed if self._replicas[replica].shunned_until_s <= now]

    def load(self, replica: str) -> int:
        known = self._replicas[replica]
        return known.own.places + known.other_places

    def has_room(self, replica: str, call: Call) -> bool:
        """A guess, which keeps a flood from the replica. One that has never answered gets one request."""
        known = self._replicas[replica]
        if known.capacity is None:
            return not known.own.places
        return known.own.has_room(call, known.capacity, known.other_places)

    def has_answered(self, replica: str) -> bool:
        return self._replicas[replica].capacity is not None

    @contextlib.contextmanager
    def holding(self, replica: str, call: Call) -> Iterator[Callable[[Admission], None]]:
        """Counts the call for as long as it is at the replica. Yields what takes the replica's answer."""
        known = self._replicas[replica]
        places = known.capacity.places_for(call) if known.capacity else 1

        def heard(admission: Admission) -> None:
            nonlocal places
            known.own.remove(call, places)
            places = admission.capacity.places_for(call) if admission.admitted else 0
            known.own.add(call, places)
            known.capacity, known.heard_s = admission.capacity, time.monotonic()
            known.others = admission.held - known.own.places

        known.own.add(call, places)
        try:
            yield heard
        finally:
            known.own.remove(call, places)

    def shun(self, replica: str, for_good: bool) -> None:
        """Serve takes seconds to strike a dead replica from its list."""
        known, until_s = self._replicas[replica], math.inf if for_good else time.monotonic() + SHUN_S
        known.shunned_until_s = max(known.shunned_until_s, until_s)
