"""Counts a request's tokens and its time in the queue, from the engine's outputs."""

import time
from typing import Any

from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreRequest

from serve.protocol.frames import Usage


class Meter:
    def __init__(self) -> None:
        self._submitted_s: float | None = None
        self._has_started = False
        self._prompt_of: dict[str, str] = {}  # By sequence, until its first output.
        self._uncounted: dict[str, int] = {}  # A prompt counts once, however many choices it has.

    def expect(self, request: EngineCoreRequest, is_resumed: bool) -> None:
        """The prompt of a resumed request was counted by the replica that began it."""
        self._submitted_s = self._submitted_s or time.monotonic()
        if not is_resumed:
            prompt = self._prompt_of[request.request_id] = request.external_req_id
            self._uncounted.setdefault(prompt, len(request.prompt_token_ids or request.prompt_embeds))

    def count(self, output: EngineCoreOutput, usage: Usage) -> None:
        """Call it after vLLM's output processor, which drops the tokens behind a stop string."""
        if tokens := len(output.new_token_ids):
            usage.generated += tokens
            usage.accepted += tokens - 1
        if (prompt := self._prompt_of.pop(output.request_id, None)) and self._uncounted[prompt]:
            usage.prompt += self._uncounted[prompt]
            usage.cached += output.prefill_stats.num_cached_tokens if output.prefill_stats else 0
            self._uncounted[prompt] = 0
        if not self._has_started and self._submitted_s:
            self._has_started = True
            started_s = _time_of(EngineCoreEventType.SCHEDULED, output) or self._submitted_s
            usage.queue_s = max(started_s - self._submitted_s, 0.0)  # The engine runs on this host.


def discount_queueing(output: EngineCoreOutput, state: Any) -> None:
    """Have vLLM's latency metrics count a request from when it started. `state` is the output processor's."""
    queued_s, started_s = (
        _time_of(each, output) for each in (EngineCoreEventType.QUEUED, EngineCoreEventType.SCHEDULED)
    )
    if state and state.stats and queued_s and started_s:
        state.stats.arrival_time += started_s - queued_s


def _time_of(kind: EngineCoreEventType, output: EngineCoreOutput) -> float | None:
    return next((event.timestamp for event in output.events or () if event.type == kind), None)
