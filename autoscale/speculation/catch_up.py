"""What it costs to wake a drafter that has slept through the tokens of many steps."""

from collections import deque
from statistics import median

from autoscale.speculation.messages import Step

ASLEEP_STEPS = 8  # After a shorter rest, the cost is lost in a step's noise.


class CatchUp:
    """Assumed to be free, as it is for a drafter that never sleeps, until two wakings show otherwise."""

    def __init__(self) -> None:
        self._rested_steps = 0
        self._backlog_tokens = 0
        self._token_s = deque([0.0] * 3, maxlen=3)

    @property
    def asleep(self) -> bool:
        return self._rested_steps >= ASLEEP_STEPS

    @property
    def seconds(self) -> float:
        return median(self._token_s) * self._backlog_tokens

    def record(self, excess_s: float) -> None:
        """The step that woke the drafter took this much longer than its other work explains."""
        self._token_s.append(max(excess_s, 0.0) / max(self._backlog_tokens, 1))

    def follow(self, step: Step) -> None:
        if step.drafted:
            self._rested_steps = self._backlog_tokens = 0
        else:
            self._rested_steps += 1
            missed = len(step.verified) + step.load.prefill_tokens
            self._backlog_tokens = min(self._backlog_tokens + missed, step.load.context_tokens)
