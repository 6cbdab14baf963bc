"""Patches `EngineCore` to start the planner, call it after each step and pass on the replica's calls."""

from operator import attrgetter

import msgspec
from vllm.v1.engine.core import EngineCore

from serve.engine.attention_limits import strictest
from serve.engine.patches.install import patch
from serve.engine.scheduling.profiler import profile_steps

UTILITY, PROFILE = "call_specfleet_scheduler", "profile_specfleet_steps"

_post_step = EngineCore.post_step
_initialize_block_size = EngineCore._initialize_effective_attention_block_size


def connect_engine_core() -> None:
    patch(EngineCore, UTILITY, _call_scheduler, must_exist=False)
    patch(EngineCore, PROFILE, _profile, must_exist=False)
    patch(EngineCore, "post_step", _after_step)
    patch(EngineCore, "_initialize_effective_attention_block_size", _start)


def _call_scheduler(core: EngineCore, method: str, arguments: list[object]) -> object:
    """A utility call reaches methods of the engine core only. It runs between steps, so it needs no lock."""
    return msgspec.to_builtins(attrgetter(method)(core.scheduler)(*arguments))


def _profile(core: EngineCore, budget_s: float) -> object:
    return msgspec.to_builtins(profile_steps(core, budget_s))


def _start(core: EngineCore) -> None:
    """The core's first call once it has a scheduler. Only the workers know which backends vLLM chose."""
    _initialize_block_size(core)
    if core.vllm_config.speculative_config:
        limits = strictest(core.collective_rpc("attention_limits"))
        core.scheduler.start_speculating(core.model_executor, limits, core.collective_rpc("graphs")[0])


def _after_step(core: EngineCore, model_executed: bool) -> None:
    """The step's tokens have left for the clients. vLLM would now fetch the drafts that its runner made."""
    planner = core.scheduler.planner
    if not (planner and planner.drafter.drafts_after_step):
        _post_step(core, model_executed)
    elif model_executed:
        planner.after_step()
