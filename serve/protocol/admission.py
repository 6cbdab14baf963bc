"""A replica's bounded queue. The replica keeps it, and each gateway predicts it by the same rules."""

from collections import Counter

from serve.protocol.frames import Admission, Call, Capacity

LEAST_DEFAULT_QUEUE = 64
SMALL_BODY_BYTES = 64 << 10
BYTES_PER_PLACE = 1 << 20
LEAST_BYTES = 64 << 20


def max_text_bytes(max_model_len: int) -> int:
    """Of one prompt. Prose and code take about 4 bytes a token."""
    return max(1 << 20, 8 * max_model_len)


def sequences_at_once(batch: int) -> int:
    """Of one request. The rest of the batch is left to others, however many sequences it asks for."""
    return max(1, batch - max(1, batch // 4))


class Occupancy:
    """The places that requests hold, and the bytes of each tenant's bodies."""

    def __init__(self) -> None:
        self.places = 0
        self._bytes: Counter[str] = Counter()

    def has_room(self, call: Call, capacity: Capacity, other_places: int = 0) -> bool:
        places, size = capacity.places_for(call), len(call.body)
        if places and self.places + other_places + places > capacity.places:
            return False
        most_bytes = max(LEAST_BYTES, BYTES_PER_PLACE * capacity.places)
        return size <= SMALL_BODY_BYTES or self._bytes[call.tenant] + size <= most_bytes

    def add(self, call: Call, places: int) -> None:
        self.places += places
        self._bytes[call.tenant] += len(call.body)

    def remove(self, call: Call, places: int) -> None:
        self.places -= places
        self._bytes[call.tenant] -= len(call.body)


class Door:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._occupancy = Occupancy()
        self.max_queue: int | None = None
        self.arrivals = 0
        """Sequences since the start, with those that a gateway refused."""

    @property
    def held(self) -> int:
        return self._occupancy.places

    @property
    def capacity(self) -> Capacity:
        queue = max(2 * self._batch, LEAST_DEFAULT_QUEUE) if self.max_queue is None else self.max_queue
        return Capacity(self._batch + queue, sequences_at_once(self._batch))

    def enter(self, call: Call) -> Admission:
        capacity = self.capacity
        admitted = call.is_retry or self._occupancy.has_room(call, capacity)
        self.arrivals += call.refused
        if admitted:
            self._occupancy.add(call, capacity.places_for(call))
            self.arrivals += call.sequences
        return Admission(admitted, self.held, capacity)

    def leave(self, call: Call) -> None:
        self._occupancy.remove(call, self.capacity.places_for(call))
