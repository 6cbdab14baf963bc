"""Gives an engine the scheduler that suits it, and the engine core the calls that reach it."""

from typing import Any

import msgspec
from vllm.v1.engine.core import EngineCore

from serve.engine.abilities import drafts_on_request, is_pooled, pooled_head
from serve.engine.drafting import ColocatedScheduler, DraftingScheduler
from serve.engine.pooled import PooledHeadScheduler, PooledScheduler
from serve.engine.scheduler import UTILITY, AsyncSteeredScheduler, SteeredScheduler

_post_step = EngineCore.post_step


def choose_scheduler(**arguments: Any) -> SteeredScheduler:
    setattr(EngineCore, UTILITY, _ask_scheduler)
    EngineCore.post_step = _draft_after_step
    config = arguments["vllm_config"]
    if is_pooled(config):
        return (PooledHeadScheduler if pooled_head(config) else PooledScheduler)(**arguments)
    if drafts_on_request(config, arguments["kv_cache_config"]):
        return ColocatedScheduler(**arguments)
    kind = AsyncSteeredScheduler if config.scheduler_config.async_scheduling else SteeredScheduler
    return kind(**arguments)


def _ask_scheduler(core: EngineCore, method: str, arguments: list[object]) -> object:
    """A utility call reaches methods of the engine core only. It runs between steps, so it needs no lock."""
    return msgspec.to_builtins(getattr(core.scheduler, method)(*arguments))


def _draft_after_step(core: EngineCore, model_executed: bool) -> None:
    if not isinstance(core.scheduler, DraftingScheduler):
        _post_step(core, model_executed)
    elif model_executed:
        core.scheduler.draft(core.model_executor)
