"""The scheduler of a target whose drafter is in a pool."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from autoscale.speculation import Controller, Plan, Reason
from autoscale.speculation.marginal import MarginalCosts
from autoscale.speculation.remote import RemoteController
from configs.schema.fleet import K
from serve.engine.instructions import Instructions, Lookup, states_in
from serve.engine.scheduling.drafting import DraftingScheduler
from serve.engine.scheduling.planner import Drafting, Scheduled
from serve.link.client import PoolClient
from serve.link.connection import Address
from serve.link.wire import MAX_FRAME_BYTES
from serve.protocol.drafts import Draft, Job
from serve.protocol.reports import SpeculationState

_FRAME_BYTES, _TOKEN_BYTES = MAX_FRAME_BYTES // 2, 5  # The other half is for names and other small parts.
FOLLOWED_AT_K_0 = 4


class PooledScheduler(DraftingScheduler):
    """For a drafter that needs only tokens."""

    _controller: RemoteController

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pool = PoolClient(self.vllm_config.model_config.get_vocab_size())
        self._mode: K | None = None
        self._in_force = Plan(self.num_spec_tokens, (), Reason.IDLE)  # What a new request may expect.

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        self._pool.tick()
        return super().schedule(*args, **kwargs)

    def link(self, host: str, port: int, pool: str, secret: str) -> None:
        self._pool.connect(Address(host, port, pool, bytes.fromhex(secret)))
        self._controller.delivered = self._pool.delivered

    def steer(self, k: K, lookup: bool) -> SpeculationState:
        if k != self._mode:
            self._mode = k
            self._in_force = Plan(self.num_spec_tokens if k == "adaptive" else k, (), Reason.IDLE)
        state = msgspec.structs.replace(super().steer(k, lookup), link=(link := self._pool.state()))
        if link.connected:
            return state
        reason = f"There is no link to the drafter's pool: {link.problem or 'one is being made'}."
        return msgspec.structs.replace(state, k=0, reason=reason, estimated_gain=None)

    def _make_controller(self) -> Controller:
        return RemoteController(range(self.num_spec_tokens + 1))

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._pool.forget(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _began(self, batch: Sequence[Scheduled]) -> None:
        """The pool reads a prompt while the target does."""
        if self._in_force.k and self._pool.is_ready:
            new = [each.write.request for each in batch if each.may_speculate and not each.generated]
            lengths = {request: self._in_force.k for request in new if request not in self._pool.sent}
            if jobs := self._jobs(lengths):
                self._pool.tell(jobs, self._in_force.costs or MarginalCosts.free())

    def _fetch(self, executor: Any, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        # With no K, a plan may only be making way for lookups.
        if plan.reason in (Reason.BEST, Reason.PINNED) and (plan.k or not self._controller.drafts):
            self._in_force = plan
        if not self._pool.is_ready or not (jobs := self._jobs(lengths)):
            return [], 0
        if not any(job.length for job in jobs):
            self._pool.tell(jobs, MarginalCosts.free())
            return [], 0
        drafts = self._pool.ask(jobs, plan.costs or MarginalCosts.free(), self._controller.patience_s)
        self._controller.delivered = self._pool.delivered
        return drafts, 0

    def _jobs(self, lengths: Mapping[str, int]) -> list[Job]:
        jobs, room = [], _FRAME_BYTES // _TOKEN_BYTES
        for request, length in lengths.items():
            text, start = self.requests[request].all_token_ids, self._pool.sent.get(request, 0)
            if self._is_within_reach(len(text)) and 0 < len(text) - start <= room:
                jobs.append(Job(request, start, text[start:], length))
                room -= len(text) - start
        return jobs

    def _is_within_reach(self, tokens: int) -> bool:
        welcome = self._pool.welcome
        return welcome is not None and tokens < welcome.reach


class PooledHeadScheduler(PooledScheduler):
    """For a head, which also needs the target's hidden states.

    Where those are missing (a cached prefix, a time at K=0, a new link), its text starts afresh.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._states: Mapping[str, bytes] = {}
        self._first_tapped: dict[str, int] = {}
        self._sent_until: dict[str, int] = {}

    def update_from_output(self, scheduled: SchedulerOutput, result: ModelRunnerOutput) -> Any:
        self._states = states_in(result)
        return super().update_from_output(scheduled, result)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._sent_until.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def _began(self, batch: Sequence[Scheduled]) -> None:
        pass

    def _plan_step(
        self, output: SchedulerOutput, batch: list[Scheduled], prefill_tokens: int, lookups: list[Lookup]
    ) -> tuple[Drafting, Instructions]:
        drafting, instructions = super()._plan_step(output, batch, prefill_tokens, lookups)
        taps, self._first_tapped = {}, {}
        if self._pool.is_ready and (welcome := self._pool.welcome):
            room = _FRAME_BYTES // (welcome.state_bytes + _TOKEN_BYTES)
            for each in sorted(self._followed(batch), key=lambda each: each.write.end - each.latest_start):
                request, _, end = each.write
                # Of a prefill that outgrows the frame, the end is what matters to the head.
                if each.may_speculate and (rows := min(end - each.latest_start, room)):
                    taps[request], self._first_tapped[request] = rows, end - rows
                    room -= rows
        return drafting, replace(instructions, taps=taps)

    def _followed(self, batch: list[Scheduled]) -> list[Scheduled]:
        """At an adaptive K=0, a few requests still are. A probe would misjudge a head that had no context."""
        if self._in_force.k or self._mode != "adaptive":
            return batch if self._in_force.k else []
        unbroken = [each for each in batch if self._sent_until.get(each.write.request) == each.latest_start]
        others = [each for each in batch if each.may_speculate and each not in unbroken[:FOLLOWED_AT_K_0]]
        return [*unbroken, *sorted(others, key=lambda each: each.generated)][:FOLLOWED_AT_K_0]

    def _jobs(self, lengths: Mapping[str, int]) -> list[Job]:
        jobs, welcome = [], self._pool.welcome
        for request_id, states in self._states.items():
            request, first = self.requests.get(request_id), self._first_tapped[request_id]
            if request is None or welcome is None or not self._is_within_reach(request.num_tokens):
                continue
            end = request.num_computed_tokens  # Rejected drafts are no longer counted.
            if tokens := request.all_token_ids[first + 1 : end + 1]:
                start = self._pool.sent.get(request_id, 0) if self._sent_until.get(request_id) == first else 0
                kept = states[: len(tokens) * welcome.state_bytes]
                jobs.append(Job(request_id, start, tokens, lengths.get(request_id, 0), kept))
                self._sent_until[request_id] = first + len(tokens)
        return jobs
