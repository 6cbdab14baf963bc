"""Has requests with slow grammars sit steps out, so that they get slower and their neighbours do not."""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from serve.engine.grammars.guard import GrammarGuard

SHARE = 0.25
"""Of the engine's time, for all slow grammars together, while any other request is there."""
MOST_IN_A_STEP_S = 0.1


class GrammarPacer:
    def __init__(self, guard: GrammarGuard) -> None:
        self._guard = guard
        self._credit_s, self._credited_at = MOST_IN_A_STEP_S, time.monotonic()

    def pace(self, scheduler: Scheduler) -> None:
        """Call it before each step is scheduled."""
        if not self._guard.counted_s and self._credit_s >= MOST_IN_A_STEP_S:
            return
        now, slow = time.monotonic(), [request for request in scheduler.running if _cost_s(request)]
        earned_s, self._credited_at = SHARE * (now - self._credited_at), now
        self._credit_s = min(self._credit_s + earned_s, MOST_IN_A_STEP_S) - self._guard.counted_s
        self._guard.counted_s = 0.0
        if len(slow) == len(scheduler.requests):
            self._credit_s = MOST_IN_A_STEP_S / 2  # Nobody else waits, but a newcomer would, for one step.
        left_s = self._credit_s
        for request in sorted(slow, key=lambda each: each.num_output_tokens):
            if left_s > 0:
                left_s -= _cost_s(request)
            else:  # vLLM counts this step before it looks.
                later = max(request.next_decode_eligible_step, scheduler.current_step + 2)
                request.next_decode_eligible_step = later


def _cost_s(request: Any) -> float:
    return request.structured_output_request.grammar.last_step_s if request.use_structured_output else 0.0
