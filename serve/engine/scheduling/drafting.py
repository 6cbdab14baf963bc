"""Schedulers that fetch drafts themselves, after a step's tokens have left for the clients.

By then they know what was accepted, what has ended and what is repeating, and the drafts come with the
drafter's confidence. It needs synchronous scheduling.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from autoscale.speculation import Controller, Load, Plan, Step
from autoscale.speculation.confident import ConfidenceController
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.instructions import Instructions, Lookup
from serve.engine.scheduling.planner import Drafting, Scheduled
from serve.engine.scheduling.scheduler import SteeredScheduler
from serve.protocol.drafts import Draft, Job


class DraftingScheduler(SteeredScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._drafting_is_late = True
        self._step: tuple[list[Scheduled], int] = [], 0
        self._drafts: dict[str, Draft] = {}
        self._hits: dict[str, int] = {}
        self._drafting_s = 0.0

    def draft(self, executor: Any) -> None:
        """Called after every step."""
        scheduled, prefill_tokens = self._step
        running = {request.request_id for request in self.running}
        batch = [self._brought_up_to_date(each) for each in scheduled if each.write.request in running]
        self._follow_repeats()
        load, plan = self._planner.decide(batch, *self._queue(), prefill_tokens, self._looks_up)
        lengths = {}
        for request_id, length in zip(load.requests or (), plan.lengths, strict=True):
            request = self.requests[request_id]
            if length := min(length, request.max_tokens - request.num_output_tokens - 1):
                lengths[request_id] = length
        costs, began = plan.costs or MarginalCosts.free(), time.perf_counter()
        drafts, read_tokens = self._fetch(executor, lengths, plan)
        self._drafting_s = time.perf_counter() - began if drafts else 0.0
        self._drafts = {draft.request: draft for draft in drafts if draft.tokens}
        kept = self._planner.accept(self._drafts.values(), costs)
        self.update_draft_token_ids(DraftTokenIds(list(kept), list(kept.values())))

        passes = max((len(draft.tokens) or 1 for draft in drafts), default=0)
        self._previous = Drafting(load, passes, bool(drafts), (), read_tokens)
        k = max(map(len, kept.values()), default=0) if plan.costs or not drafts else plan.k
        self._tally.steps_by_k[k] += bool(drafts or (load.decoding and (not plan.k or lengths)))

    def _fetch(self, executor: Any, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        """The drafts, and how many tokens of prompts and backlog the drafter had to read first."""
        raise NotImplementedError

    def _began(self, batch: Sequence[Scheduled]) -> None:
        """The target is about to run this step."""
        raise NotImplementedError

    def _make_controller(self) -> Controller:
        return ConfidenceController(range(self.num_spec_tokens + 1))

    def _set_drafts(self) -> list[Lookup]:
        return self._set_lookups()

    def _plan_step(
        self, output: SchedulerOutput, batch: list[Scheduled], prefill_tokens: int, lookups: list[Lookup]
    ) -> tuple[Drafting, Instructions]:
        self._step = batch, prefill_tokens
        self._began(batch)
        decoding = sum(each.will_decode for each in batch)
        load = Load(decoding, 0, sum(each.write.end for each in batch), prefill_tokens)
        return Drafting(load, 0, False, (), 0), Instructions(False, lookups=lookups, after_output=True)

    def _scored(self, step: Step, result: ModelRunnerOutput) -> Step:
        drafts, self._drafts = self._drafts, {}
        trials = {
            request: drafts[request].trials(result.sampled_token_ids[result.req_id_to_index[request]])
            for request in step.requests or ()
            if request in drafts
        }
        # A drafter has read all of its own draft but the last token.
        self._hits = {
            request: min(sum(hit for _, hit in tried), len(drafts[request].tokens) - 1) + 1
            for request, tried in trials.items()
        }
        return replace(step, trials=trials, drafting_seconds=self._drafting_s)

    def _brought_up_to_date(self, each: Scheduled) -> Scheduled:
        request = self.requests[each.write.request]
        within_reach = request.num_tokens < self._reach
        generated = max(request.num_output_tokens - 1, 0)  # The planner counts on one more from this step.
        return each._replace(may_speculate=each.may_speculate and within_reach, generated=generated)


class ColocatedScheduler(DraftingScheduler):
    """Its draft model is in its own workers. It reads what it has missed only when it has to draft."""

    def _began(self, batch: Sequence[Scheduled]) -> None:
        assert self._ledger
        self._ledger.record([each.write for each in batch], drafter_runs=False)

    def _fetch(self, executor: Any, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        assert self._ledger
        ends = ((request, self.requests[request].num_tokens) for request in lengths)
        jobs = []
        for request, start, end in self._ledger.catch_up(ends, self.max_num_scheduled_tokens):
            start = min(start + self._hits.get(request, 0), end - 1)
            length = lengths[request] if self._ledger.is_current(request) else 0
            jobs.append(Job(request, start, self.requests[request].all_token_ids[start:end], length))
        if not jobs:
            return [], 0
        drafts = executor.collective_rpc("draft", args=(jobs, plan.costs or MarginalCosts.free()))[0]
        return drafts, sum(len(job.tokens) for job in jobs if len(job.tokens) > 2)
