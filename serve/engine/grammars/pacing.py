"""Leaves requests with slow grammars out of some steps, so that they do not slow down the others."""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from serve.engine.grammars.guard import GrammarGuard

SHARE = 0.25
"""The share of the engine's time that all slow grammars get together, while other requests run."""
MAX_PER_STEP_S = 0.1


class GrammarPacer:
    def __init__(self, guard: GrammarGuard) -> None:
        self._guard = guard
        self._credit_s, self._credited_at = MAX_PER_STEP_S, time.monotonic()

    def pace(self, scheduler: Scheduler) -> None:
        """Call it before each step is scheduled."""
        if not self._guard.counted_s and self._credit_s >= MAX_PER_STEP_S:
            return
        now, slow = time.monotonic(), [request for request in scheduler.running if _cost_s(request)]
        earned_s, self._credited_at = SHARE * (now - self._credited_at), now
        self._credit_s = min(self._credit_s + earned_s, MAX_PER_STEP_S) - self._guard.counted_s
        self._guard.counted_s = 0.0
        if len(slow) == len(scheduler.requests):
            self._credit_s = MAX_PER_STEP_S / 2  # Nobody else waits, but a newcomer would, for one step.
        left_s = self._credit_s
        for request in sorted(slow, key=lambda each: each.num_output_tokens):
            if left_s > 0:
                left_s -= _cost_s(request)
            else:
                skip_next_step(scheduler, request)


def skip_next_step(scheduler: Scheduler, request: Any) -> None:
    """vLLM increments `current_step` before it compares, so 2 skips one step."""
    request.next_decode_eligible_step = max(request.next_decode_eligible_step, scheduler.current_step + 2)


def _cost_s(request: Any) -> float:
    return request.structured_output_request.grammar.last_step_s if request.use_structured_output else 0.0
