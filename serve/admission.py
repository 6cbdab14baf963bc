"""A replica's bounded queue."""

from serve.frames import Admission, Call

LEAST_DEFAULT_QUEUE = 64


class Door:
    def __init__(self, batch: int) -> None:
        self._batch = batch
        self.max_queue: int | None = None
        self.held = 0
        self.arrivals = 0
        """Since the start, with those that a gateway refused."""

    @property
    def limit(self) -> int:
        queue = max(2 * self._batch, LEAST_DEFAULT_QUEUE) if self.max_queue is None else self.max_queue
        return self._batch + queue

    def enter(self, call: Call) -> Admission:
        admitted = call.is_retry or has_room(self.held, self.limit, call.sequences)
        self.arrivals += call.refused
        if admitted:
            self.held += call.sequences
            self.arrivals += call.sequences
        return Admission(admitted, self.held, self.limit)

    def leave(self, call: Call) -> None:
        self.held -= call.sequences


def has_room(held: int, limit: int, sequences: int) -> bool:
    """One request may overfill the queue, or one with many prompts would never get in."""
    return held < limit or not sequences
