"""The base class of drafters that run after a step's tokens have been sent: our drafting loop, and a pool.

Their drafts reach the scheduler as tokens, with the drafter's confidence in each. That needs synchronous
scheduling.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request

from autoscale.speculation import Load, Plan, Step
from autoscale.speculation.marginal import MarginalCosts
from serve.engine.instructions import Instructions
from serve.engine.sources.base import (
    Beginning,
    Drafts,
    DraftSource,
    Scheduled,
    SourceContext,
    room_for_drafts,
)
from serve.engine.sources.shared_noise import SharedNoise
from serve.protocol.drafts import Draft


class AfterStepSource(DraftSource, ABC):
    drafts_after_step = True

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._noise = SharedNoise(self.scheduler, self.allowed.noise)
        self._unverified: dict[str, Draft] = {}
        self._beginnings: Mapping[str, Beginning] = {}
        self._drafting_s = 0.0

    @abstractmethod
    def fetch(self, lengths: Mapping[str, int], plan: Plan) -> tuple[list[Draft], int]:
        """Drafts of at most these lengths, and how many tokens of prompts and backlog were read for them."""

    def admit(self, request: Request) -> None:
        self._noise.admit(request)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        requests, reach = self.scheduler.requests, self.allowed.reach
        within_reach = (name for name in load.requests or () if requests[name].num_tokens < reach)
        return replace(load, requests=tuple(within_reach))

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        lengths, self._beginnings = drafts.lengths, drafts.beginnings
        is_asked = any(lengths.values())
        if not plan.keeps_equal:
            requests = self.scheduler.requests
            lengths = {name: min(length, room_for_drafts(requests[name])) for name, length in lengths.items()}
        wanted = {request: length for request, length in lengths.items() if length}
        began = time.perf_counter()
        fetched, drafts.read_tokens = self.fetch(wanted, plan)
        self._drafting_s = time.perf_counter() - began if fetched else 0.0
        self._unverified = {draft.request: draft for draft in fetched if draft.tokens}

        costs, kept = plan.costs or MarginalCosts.free(), {}
        for request, draft in self._unverified.items():
            tokens, chances = self._beginnings.get(request, Beginning())
            length, drafts.gains[request] = costs.appraise([*chances, *map(costs.chance, draft.confidences)])
            kept[request] = [*tokens, *draft.tokens][:length]
        self.scheduler.update_draft_token_ids(DraftTokenIds(list(kept), list(kept.values())))

        drafts.lengths = {request: len(tokens) for request, tokens in kept.items()}
        drafts.passes = max((len(draft.tokens) or 1 for draft in fetched), default=0)
        if fetched and not plan.costs:
            drafts.k = plan.k if is_asked else 0
        elif wanted or not is_asked:
            drafts.k = max(drafts.lengths.values(), default=0)

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        return replace(given, after_output=True, host_drafts=list(step.scheduled_spec_decode_tokens))

    def observe(self, step: Step, result: ModelRunnerOutput) -> Step:
        """Score each draft against the text, with the tokens that were cut from it."""
        drafts, self._unverified = self._unverified, {}
        scored = []
        for request in filter(drafts.__contains__, step.requests or ()):
            truth = result.sampled_token_ids[result.req_id_to_index[request]]
            given = list(self._beginnings[request].tokens) if request in self._beginnings else []
            if len(truth) > len(given) and truth[: len(given)] == given:
                scored.append((drafts[request], truth[len(given) :]))
        self._noise.observe([(draft, truth[0]) for draft, truth in scored])
        trials = {draft.request: draft.trials(truth) for draft, truth in scored}
        return replace(
            step,
            trials=trials,
            looked_up=step.looked_up.union(self._beginnings),
            drafting_seconds=self._drafting_s,
        )

    def forget(self, request: str) -> None:
        self._noise.forget(request)
