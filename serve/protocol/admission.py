"""The rules of admission. A replica enforces them, and each gateway uses them to predict its decision.

A replica has one slot for each sequence that it can run or queue. One key may fill them all. Another key is
then still admitted up to an equal share, and the first is refused until it is back within its own.
"""

from collections import Counter

from serve.protocol.frames import Call, Capacity

MIN_DEFAULT_QUEUE = 64
MAX_OVERCOMMIT = 2  # What keys that are within their share may bring the slots to, as a multiple.
SMALL_BODY_BYTES = 64 << 10
BYTES_PER_SLOT = 1 << 20
MIN_TENANT_BYTES = 64 << 20


def max_text_bytes(max_model_len: int) -> int:
    """The size limit of one prompt. Prose and code take about 4 bytes a token."""
    return max(1 << 20, 8 * max_model_len)


def sequences_at_once(batch: int) -> int:
    """How many sequences of one request may run at once. The rest of the batch is left for others."""
    return max(1, batch - max(1, batch // 4))


class Occupancy:
    """The slots that each tenant's requests hold, and the bytes of their bodies."""

    def __init__(self) -> None:
        self._interactive: Counter[str] = Counter()
        self._batch: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @property
    def slots(self) -> int:
        return self._interactive.total() + self._batch.total()

    @property
    def interactive_slots(self) -> int:
        return self._interactive.total()

    def slots_of(self, call: Call) -> int:
        """What the call's tenant holds."""
        return self._of_priority(call)[call.tenant]

    def has_room(self, call: Call, capacity: Capacity) -> bool:
        slots, size = capacity.slots_for(call), len(call.body)
        if slots and not self._has_slots(call, slots, capacity.slots):
            return False
        max_bytes = max(MIN_TENANT_BYTES, BYTES_PER_SLOT * capacity.slots)
        return size <= SMALL_BODY_BYTES or self._bytes[call.tenant] + size <= max_bytes

    def add(self, call: Call, slots: int) -> None:
        _change(self._of_priority(call), call.tenant, slots)
        _change(self._bytes, call.tenant, len(call.body))

    def remove(self, call: Call, slots: int) -> None:
        _change(self._of_priority(call), call.tenant, -slots)
        _change(self._bytes, call.tenant, -len(call.body))

    def _has_slots(self, call: Call, wanted: int, capacity: int) -> bool:
        """Interactive keys do not see the slots of batch keys, which share what the others leave."""
        held = self._of_priority(call)
        available = capacity - self.interactive_slots if call.is_batch else capacity
        total, own = held.total() + wanted, held[call.tenant]
        share = available / (len(held) + (not own))
        is_within_share = not own or own + wanted <= share
        return total <= available or (is_within_share and total <= MAX_OVERCOMMIT * available)

    def _of_priority(self, call: Call) -> Counter[str]:
        return self._batch if call.is_batch else self._interactive


def _change(counts: Counter[str], tenant: str, by: int) -> None:
    counts[tenant] += by
    if not counts[tenant]:
        del counts[tenant]
