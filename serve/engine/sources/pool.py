"""A drafter in a pool, which the scheduler asks over the link. So every rank gets the same drafts."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from autoscale.speculation import DrafterTraits, Load, Plan, Reason
from autoscale.speculation.marginal import MarginalCosts
from configs.schema.fleet import K
from serve.engine.sources.after_step import AfterStepSource
from serve.engine.sources.base import Scheduled, SourceContext, Steering, may_speculate
from serve.link.client import PoolClient
from serve.link.connection import Address
from serve.link.wire import MAX_FRAME_BYTES
from serve.protocol.drafts import Draft, Job
from serve.protocol.reports import SpeculationState

JOB_BYTES, TOKEN_BYTES = MAX_FRAME_BYTES // 2, 5  # A frame's other half is for names and other small parts.


class PoolSource(AfterStepSource):
    """The target pays only for its wait, which has little to do with K. So it counts as one pass."""

    traits = DrafterTraits(max_passes=1, scores_tokens=True, is_remote=True)

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._pool = PoolClient(self.scheduler.vllm_config.model_config.get_vocab_size())
        self._mode: K | None = None
        self._settled = Plan(
            self.scheduler.num_spec_tokens, (), Reason.IDLE
        )  # What a new request may expect.

    @abstractmethod
    def jobs(self, lengths: Mapping[str, int]) -> list[Job]:
        """What the pool must be sent, to draft up to these lengths."""

    def link(self, host: str, port: int, pool: str, secret: str) -> None:
        self._pool.connect(Address(host, port, pool, bytes.fromhex(secret)))

    def before_scheduling(self) -> None:
        self._pool.tick()

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        return replace(super().offer(batch, load), delivered=self._pool.delivered)

    def fetch(self, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        if plan.reason in (Reason.BEST, Reason.PINNED):
            self._settled = plan
        if not self._pool.is_ready or not (jobs := self.jobs(lengths)):
            return [], 0
        if not any(job.length for job in jobs):
            self._pool.tell(jobs, MarginalCosts.free())
            return [], 0
        return self._pool.ask(jobs, plan.costs or MarginalCosts.free(), plan.wait_s), 0

    def forget(self, request: str) -> None:
        super().forget(request)
        self._pool.forget(request)

    def steer(self, state: SpeculationState, steering: Steering) -> SpeculationState:
        if state.mode != self._mode:
            self._mode = state.mode
            k = self.scheduler.num_spec_tokens if state.mode == "adaptive" else state.mode
            self._settled = Plan(k, (), Reason.IDLE)
        link = self._pool.state()
        if link.connected:
            return msgspec.structs.replace(state, link=link)
        reason = f"There is no link to the drafter's pool: {link.problem or 'one is being made'}."
        return msgspec.structs.replace(state, link=link, k=0, reason=reason, estimated_gain=None)

    def _is_within_reach(self, tokens: int) -> bool:
        drafter = self._pool.drafter
        return drafter is not None and tokens < drafter.reach


class PoolModelSource(PoolSource):
    """A draft model, which needs only the tokens."""

    def after_scheduling(self, batch: Sequence[Scheduled]) -> None:
        """The pool reads a prompt while the target does."""
        if self._settled.k and self._pool.is_ready:
            new = [
                each.id for each in batch if not each.generated and may_speculate(each.request, self.allowed)
            ]
            if jobs := self.jobs({name: self._settled.k for name in new if name not in self._pool.sent}):
                self._pool.tell(jobs, self._settled.costs or MarginalCosts.free())

    def jobs(self, lengths: Mapping[str, int]) -> list[Job]:
        jobs, room = [], JOB_BYTES // TOKEN_BYTES
        for request, length in lengths.items():
            text, start = self.scheduler.requests[request].all_token_ids, self._pool.sent.get(request, 0)
            if self._is_within_reach(len(text)) and 0 < len(text) - start <= room:
                jobs.append(Job(request, start, text[start:], length, noise=self._noise.of(request)))
                room -= len(text) - start
        return jobs
