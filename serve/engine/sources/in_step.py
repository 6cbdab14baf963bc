"""A drafter that vLLM runs within the step: a head, MTP layers or a draft model. GPU recipes use this one.

The scheduler may be a step ahead of the device, so it chooses each draft's length and never sees its tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput

from autoscale.speculation import DrafterTraits, Load, Plan
from serve.engine.instructions import Instructions, Span
from serve.engine.sources.base import Drafts, DraftSource, Scheduled, SourceContext
from serve.engine.sources.sleep import DrafterSleep


class InStepSource(DraftSource):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        allowed = context.allowed
        self.traits = DrafterTraits(
            max_passes=1 if allowed.drafts_block else None, blocks=allowed.block_lengths
        )
        self._sleep = DrafterSleep(self.scheduler) if allowed.catch_up else None
        self._runs = False
        self._catch_up: Sequence[Span] = ()

    def after_scheduling(self, batch: Sequence[Scheduled]) -> None:
        if self._sleep:
            self._sleep.admit(batch)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        if not self._is_within_reach(batch):
            load = replace(load, requests=())
        return self._sleep.offer(batch, load) if self._sleep else load

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        if plan.keeps_equal or self.allowed.equal_drafts:
            drafts.lengths = dict.fromkeys(drafts.lengths, max(drafts.lengths.values(), default=0))
        if self._sleep:
            self._wake(self._sleep, batch, drafts)
        drafts.k = max(drafts.lengths.values(), default=0)
        drafts.passes = drafts.k if self.traits.blocks or not self.allowed.drafts_block else min(drafts.k, 1)
        # A head must see every position to keep its cache whole, so it runs at K=0 too.
        may_rest = self._sleep or not self.allowed.drafter_cache
        self._runs = drafts.k > 0 if may_rest else self._is_within_reach(batch)

    def instruct(
        self, step: SchedulerOutput, batch: Sequence[Scheduled], given: Instructions
    ) -> Instructions:
        return replace(given, drafter_runs=self._runs, catch_up=self._catch_up)

    def backlog(self, scheduled: Scheduled) -> int:
        return self._sleep.backlog.missed(scheduled.span) if self._sleep else 0

    def reread(self) -> None:
        """A head's cache can only be made with the target, so cached prefixes must be computed again."""
        if self._sleep:
            self._sleep.reread()
        elif self.allowed.drafter_cache:
            cache = self.scheduler.kv_cache_manager
            cache.evict_blocks(set(range(cache.block_pool.num_gpu_blocks)))

    def forget(self, request: str) -> None:
        if self._sleep:
            self._sleep.forget(request)

    def _is_within_reach(self, batch: Sequence[Scheduled]) -> bool:
        """One request beyond it stops the drafter for the whole batch."""
        return max(each.span.end for each in batch) < self.allowed.reach

    def _wake(self, sleep: DrafterSleep, batch: Sequence[Scheduled], drafts: Drafts) -> None:
        """Only the requests that have caught up keep their drafts."""
        wanted = [(each.id, each.latest_start) for each in batch if drafts.lengths.get(each.id)]
        self._catch_up = sleep.catch_up(wanted)
        is_current = sleep.backlog.is_current
        drafts.lengths = {
            request: length for request, length in drafts.lengths.items() if is_current(request)
        }
        runs = any(drafts.lengths.values())
        sleep.backlog.record((each.span for each in batch), drafter_runs=runs)
        drafts.read_tokens = sum(span.end - span.start for span in self._catch_up)
        if runs:
            drafts.read_tokens += sum(each.prefill_tokens for each in batch)
