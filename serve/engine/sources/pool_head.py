"""A head in a pool, which also needs the target's hidden states.

Where those are missing (a cached prefix, a time at K=0, a new link), its text starts afresh.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from autoscale.speculation import Step
from serve.engine.instructions import Instructions, states_in
from serve.engine.sources.base import Scheduled, SourceContext, may_speculate
from serve.engine.sources.pool import JOB_BYTES, TOKEN_BYTES, PoolSource
from serve.protocol.drafts import Job

FOLLOWED_AT_K_0 = 4


class PoolHeadSource(PoolSource):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._states: Mapping[str, bytes] = {}
        self._states_from: dict[str, int] = {}
        self._sent_until: dict[str, int] = {}

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        state_rows, self._states_from = {}, {}
        if self._pool.is_ready and (drafter := self._pool.drafter):
            room = JOB_BYTES // (drafter.state_bytes + TOKEN_BYTES)
            for each in sorted(self._followed(batch), key=lambda each: each.span.end - each.latest_start):
                # Of a prefill that outgrows the frame, the end is what matters to the head.
                if rows := min(each.span.end - each.latest_start, room):
                    state_rows[each.id], self._states_from[each.id] = rows, each.span.end - rows
                    room -= rows
        return replace(super().instruct(step, batch, given), state_rows=state_rows)

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        self._states = states_in(result)
        return super().observe(step, result)

    def jobs(self, lengths: Mapping[str, int]) -> list[Job]:
        jobs, drafter = [], self._pool.drafter
        for name, states in self._states.items():
            request, first = self.scheduler.requests.get(name), self._states_from[name]
            if request is None or drafter is None or not self._is_within_reach(request.num_tokens):
                continue
            end = request.num_computed_tokens  # Rejected drafts are no longer counted.
            if tokens := request.all_token_ids[first + 1 : end + 1]:
                start = self._pool.sent.get(name, 0) if self._sent_until.get(name) == first else 0
                kept = states[: len(tokens) * drafter.state_bytes]
                jobs.append(Job(name, start, tokens, lengths.get(name, 0), kept, self._noise.of(name)))
                self._sent_until[name] = first + len(tokens)
        return jobs

    def forget(self, request: str) -> None:
        super().forget(request)
        self._sent_until.pop(request, None)

    def _followed(self, batch: Sequence[Scheduled]) -> list[Scheduled]:
        """The requests whose hidden states go to the pool.

        At an adaptive K=0 a few still do, since a probe would misjudge a head that had no context.
        """
        batch = [each for each in batch if may_speculate(each.request, self.allowed)]
        if self._settled.k or self._mode != "adaptive":
            return batch if self._settled.k else []

        def unbroken_and_young_first(each: Scheduled) -> tuple[bool, int]:
            return self._sent_until.get(each.id) != each.latest_start, each.generated

        return sorted(batch, key=unbroken_and_young_first)[:FOLLOWED_AT_K_0]
