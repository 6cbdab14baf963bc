"""Lets a draft model sleep through the steps that need no drafts, and prices what waking it would cost."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm.v1.core.sched.scheduler import Scheduler

from autoscale.speculation import Load
from autoscale.speculation.prefill_ratio import PrefillRatio
from serve.engine.instructions import Span
from serve.engine.sources.backlog import Backlog
from serve.engine.sources.base import Scheduled

LAST_TOKENS = 2  # A request gets one token from this step and one from the next, without any draft.


class DrafterSleep:
    def __init__(self, scheduler: Scheduler) -> None:
        blocks_of = scheduler.kv_cache_manager.get_block_ids
        self.backlog = Backlog(scheduler.block_size, lambda request: blocks_of(request)[0])
        self._scheduler = scheduler
        self._prefills = PrefillRatio()

    def admit(self, batch: Sequence[Scheduled]) -> None:
        for each in batch:
            if each.is_new:
                self.backlog.admit(each.span)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        offered = set(load.requests or ())
        worth_waking = [each for each in batch if each.id in offered and not self._is_ending_asleep(each)]
        reads_per_token = self._prefills.update(
            (each.id, each.request.num_prompt_tokens - each.span.start, each.generated) for each in batch
        )
        return replace(
            load,
            requests=tuple(each.id for each in worth_waking),
            backlog_tokens=sum(self.backlog.missed(each.span) for each in worth_waking),
            reads_per_token=reads_per_token,
        )

    def catch_up(self, positions: Iterable[tuple[str, int]]) -> list[Span]:
        """What to read now, to bring these requests up to these positions: at most a step's tokens."""
        return self.backlog.catch_up(positions, self._scheduler.max_num_scheduled_tokens)

    def reread(self) -> None:
        running = (request.request_id for request in self._scheduler.running)
        self.backlog.miss_everything(running, self._scheduler.kv_cache_manager.block_pool.num_gpu_blocks)

    def forget(self, request: str) -> None:
        self.backlog.forget(request)
        self._prefills.forget(request)

    def _is_ending_asleep(self, each: Scheduled) -> bool:
        is_ending = each.request.max_tokens - each.generated <= LAST_TOKENS
        return is_ending and not self.backlog.is_current(each.id)
