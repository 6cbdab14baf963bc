"""The rules of admission. A replica enforces them, and each gateway uses them to predict its decision.

A replica has one slot for each sequence that it can run or queue.
"""

from collections import Counter

from serve.protocol.frames import Call, Capacity

MIN_DEFAULT_QUEUE = 64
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
    """The slots that requests hold, and the bytes of each tenant's bodies."""

    def __init__(self) -> None:
        self.slots = 0
        self._bytes: Counter[str] = Counter()

    def has_room(self, call: Call, capacity: Capacity, other_slots: int = 0) -> bool:
        slots, size = capacity.slots_for(call), len(call.body)
        if slots and self.slots + other_slots + slots > capacity.slots:
            return False
        max_bytes = max(MIN_TENANT_BYTES, BYTES_PER_SLOT * capacity.slots)
        return size <= SMALL_BODY_BYTES or self._bytes[call.tenant] + size <= max_bytes

    def add(self, call: Call, slots: int) -> None:
        self.slots += slots
        self._bytes[call.tenant] += len(call.body)

    def remove(self, call: Call, slots: int) -> None:
        self.slots -= slots
        self._bytes[call.tenant] -= len(call.body)
