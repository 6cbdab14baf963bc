"""What one gateway knows about a model's replicas: which are healthy, and how loaded each is."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from serve.protocol.admission import SMALL_BODY_BYTES, Occupancy
from serve.protocol.frames import Admission, Call, Capacity

LOAD_REPORT_TTL_S = 1.0
EJECT_S = 5.0


@dataclass
class _Replica:
    own: Occupancy = field(default_factory=Occupancy)
    """This gateway's requests."""
    capacity: Capacity | None = None
    other_slots: int = 0
    """The slots that other gateways' requests held at the replica's last admission."""
    other_interactive_slots: int = 0
    reported_s: float = -math.inf
    refused: dict[str, tuple[int, float]] = field(default_factory=dict)
    """By tenant: the slots that it would have held through this gateway with a refused call, and when."""
    ejected_until_s: float = 0.0


class ReplicaTracker:
    def __init__(self, listed: Callable[[], Collection[str]]) -> None:
        """`listed` gives the replicas that Serve believes are running."""
        self._listed = listed
        self._replicas: defaultdict[str, _Replica] = defaultdict(_Replica)

    def healthy(self) -> list[str]:
        now, listed = time.monotonic(), self._listed()
        for gone in self._replicas.keys() - listed:
            del self._replicas[gone]
        return [replica for replica in listed if self._replicas[replica].ejected_until_s <= now]

    def load(self, replica: str, call: Call) -> int:
        """Batch requests give way to an interactive one, so they are no load to it."""
        known = self._replicas[replica]
        own = known.own.slots if call.is_batch else known.own.interactive_slots
        others = known.other_slots if call.is_batch else known.other_interactive_slots
        return own + (max(others, 0) if _is_fresh(known.reported_s) else 0)

    def has_room(self, replica: str, call: Call) -> bool:
        """Predicts the replica's admission decision, so that a flood of requests stops at the gateway.

        A replica whose capacity is not known yet gets one request at a time.
        """
        known = self._replicas[replica]
        if known.capacity is None:
            return not known.own.slots
        too_many, at_s = known.refused.get(call.tenant, (0, -math.inf))
        if _is_fresh(at_s) and known.own.slots_of(call) + known.capacity.slots_for(call) >= too_many:
            return False
        return known.own.has_room(call, known.capacity)

    def knows_capacity(self, replica: str) -> bool:
        return self._replicas[replica].capacity is not None

    @contextlib.contextmanager
    def in_flight(self, replica: str, call: Call) -> Iterator[Callable[[Admission], None]]:
        """Counts the call in the replica's load. Yields a callback for the replica's admission decision."""
        known = self._replicas[replica]
        slots = known.capacity.slots_for(call) if known.capacity else 1

        def on_admission(admission: Admission) -> None:
            nonlocal slots
            known.own.remove(call, slots)
            slots = admission.capacity.slots_for(call) if admission.admitted else 0
            known.own.add(call, slots)
            known.capacity, known.reported_s = admission.capacity, time.monotonic()
            known.other_slots = admission.held - known.own.slots
            known.other_interactive_slots = (
                admission.held - admission.held_by_batch - known.own.interactive_slots
            )
            if admission.admitted:
                known.refused.pop(call.tenant, None)
            elif call.sequences and len(call.body) <= SMALL_BODY_BYTES:  # A large one may lack only bytes.
                wanted = known.own.slots_of(call) + admission.capacity.slots_for(call)
                known.refused[call.tenant] = wanted, known.reported_s

        known.own.add(call, slots)
        try:
            yield on_admission
        finally:
            known.own.remove(call, slots)

    def eject(self, replica: str, permanently: bool) -> None:
        """Stops routing to a replica at once. Serve takes seconds to remove a dead one from its list."""
        known = self._replicas[replica]
        until_s = math.inf if permanently else time.monotonic() + EJECT_S
        known.ejected_until_s = max(known.ejected_until_s, until_s)


def _is_fresh(reported_s: float) -> bool:
    return time.monotonic() - reported_s < LOAD_REPORT_TTL_S
