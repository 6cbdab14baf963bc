"""Gives an engine the scheduler that suits it, and the engine core the calls that reach it."""

from typing import Any

import msgspec
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from serve.engine.attention_limits import strictest
from serve.engine.capabilities import drafts_on_request, is_pooled, pooled_head
from serve.engine.grammars.pacing import GrammarPacingScheduler
from serve.engine.scheduling.drafting import ColocatedScheduler, DraftingScheduler
from serve.engine.scheduling.pooled import PooledHeadScheduler, PooledScheduler
from serve.engine.scheduling.resuming import ResumingScheduler
from serve.engine.scheduling.scheduler import UTILITY, AsyncSteeredScheduler, SteeredScheduler
from serve.protocol.vitals import Pulse

_post_step = EngineCore.post_step
_initialize_block_size = EngineCore._initialize_effective_attention_block_size


class _Supervised(GrammarPacingScheduler, ResumingScheduler):
    """What every replica's scheduler has, with or without speculation."""

    _scheduled_tokens = 0

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        self._scheduled_tokens += output.total_num_scheduled_tokens
        return output

    def pulse(self) -> Pulse:
        return Pulse(self._scheduled_tokens, self.has_unfinished_requests())


def choose_scheduler(**arguments: Any) -> Any:
    setattr(EngineCore, UTILITY, _ask_scheduler)
    EngineCore.post_step = _draft_after_step
    EngineCore._initialize_effective_attention_block_size = _tell_attention_limits
    kind = _kind(arguments["vllm_config"], arguments["kv_cache_config"])
    return type(kind.__name__, (_Supervised, kind), {})(**arguments)


def _kind(config: Any, cache: Any) -> Any:
    is_asynchronous = config.scheduler_config.async_scheduling
    if not config.speculative_config:
        return AsyncScheduler if is_asynchronous else Scheduler
    if is_pooled(config):
        return PooledHeadScheduler if pooled_head(config) else PooledScheduler
    if drafts_on_request(config, cache):
        return ColocatedScheduler
    return AsyncSteeredScheduler if is_asynchronous else SteeredScheduler


def _ask_scheduler(core: EngineCore, method: str, arguments: list[object]) -> object:
    """A utility call reaches methods of the engine core only. It runs between steps, so it needs no lock."""
    return msgspec.to_builtins(getattr(core.scheduler, method)(*arguments))


def _tell_attention_limits(core: EngineCore) -> None:
    """The core's first call once it has a scheduler. Only the workers know which backends vLLM chose."""
    _initialize_block_size(core)
    if isinstance(core.scheduler, AsyncSteeredScheduler):
        core.scheduler.set_attention_limits(strictest(core.collective_rpc("attention_limits")))


def _draft_after_step(core: EngineCore, model_executed: bool) -> None:
    if not isinstance(core.scheduler, DraftingScheduler):
        _post_step(core, model_executed)
    elif model_executed:
        core.scheduler.draft(core.model_executor)
