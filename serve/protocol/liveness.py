"""Telling a frozen engine from a busy one."""

from typing import NamedTuple

BUSY_TIMEOUT_FACTOR = (
    10  # A step that compiles a kernel takes minutes. A hung GPU also keeps a core spinning.
)
COMPUTING_SHARE = 0.05  # An engine that uses less of a core than this is idle.


class SchedulerStatus(NamedTuple):
    """The scheduler's reply to the watchdog, sent between steps."""

    scheduled_tokens: int
    has_work: bool


class StallDetector:
    """Adds up the intervals it is given instead of reading a clock, so a paused host is not a stall."""

    def __init__(self) -> None:
        self._scheduled_tokens = 0
        self._stalled_s = self._idle_s = 0.0

    def note(self, seconds: float, status: SchedulerStatus | None, cpu_s: float) -> None:
        """`status` is None while the engine has not answered. `cpu_s` is what it used in these seconds."""
        if status and (status.scheduled_tokens != self._scheduled_tokens or not status.has_work):
            self._scheduled_tokens, self._stalled_s, self._idle_s = status.scheduled_tokens, 0.0, 0.0
            return
        self._stalled_s += seconds
        self._idle_s = 0.0 if cpu_s > COMPUTING_SHARE * seconds else self._idle_s + seconds

    def is_frozen(self, after_s: float) -> bool:
        return self._idle_s >= after_s or self._stalled_s >= BUSY_TIMEOUT_FACTOR * after_s
