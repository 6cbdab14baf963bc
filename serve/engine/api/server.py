"""vLLM's engine and its own OpenAI application, started as `vllm serve` starts them but with no socket."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import msgspec
from starlette.types import ASGIApp
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext

from autoscale.speculation import Knowledge, Step
from configs.schema.fleet import K
from serve.engine.api.extra_fields import ReadExtraFields
from serve.engine.api.llm import FleetLLM
from serve.engine.api.preparation import LargeRequestsTakeTurns, off_the_loop_if_large
from serve.engine.api.processes import EngineProcesses
from serve.engine.api.profile_cache import ProfileCache
from serve.engine.arguments import import_parser_plugins, parse_options
from serve.engine.grammars.sandbox import GrammarSandbox
from serve.engine.patches.install import patch
from serve.engine.patches.parsers import patch_parsers
from serve.engine.patches.request_errors import patch_error_handlers
from serve.engine.patches.request_validation import patch_validation
from serve.engine.patches.text_limit import patch_tokenizers
from serve.engine.scheduling.engine_core import PROFILE, UTILITY
from serve.engine.tenants import separate_media
from serve.protocol.endpoint import VLLM_KEY_VARIABLE
from serve.protocol.frames import Loss
from serve.protocol.liveness import SchedulerStatus
from serve.protocol.reports import SpeculationState


@dataclass(frozen=True)
class Engine:
    app: ASGIApp
    _llm: FleetLLM
    _sandbox: GrammarSandbox
    _lifespan: contextlib.AsyncExitStack
    processes: EngineProcesses

    @classmethod
    async def start(cls, options: Mapping[str, object]) -> Self:
        args = parse_options(options)
        import_parser_plugins(args)
        usage = UsageContext.OPENAI_API_SERVER  # vLLM's batch size defaults depend on it.
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(usage)
        os.environ.pop(VLLM_KEY_VARIABLE, None)  # The gateway checks that key, and does not pass it on.
        sandbox = GrammarSandbox(config)
        llm = FleetLLM.from_vllm_config(
            config,
            usage_context=usage,
            enable_log_requests=args.enable_log_requests,
            disable_log_stats=args.disable_log_stats,
        )
        llm.use_sandbox(sandbox)
        try:
            tasks = await llm.get_supported_tasks()
            app = build_app(args, tasks, llm.model_config)
            patch_validation(off_the_loop_if_large)
            patch_tokenizers(llm.model_config.max_model_len)
            separate_media(llm.renderer)
            await init_app_state(llm, app.state, args, tasks)
            patch_error_handlers(app)
            patch_parsers(app.state, llm.renderer.tokenizer)
            patch(app.state, "server", SimpleNamespace(), must_exist=False)
            lifespan = contextlib.AsyncExitStack()
            await lifespan.enter_async_context(app.router.lifespan_context(app))
        except BaseException:
            llm.shutdown()
            raise
        processes = EngineProcesses(llm.engine_core.resources.engine_manager.processes)
        tokenizer, context = llm.renderer.tokenizer, llm.model_config.max_model_len
        reading = ReadExtraFields(
            app, lambda text: tokenizer.encode(text, add_special_tokens=False) if tokenizer else [], context
        )
        return cls(
            LargeRequestsTakeTurns(reading, llm.renderer, llm.tenants), llm, sandbox, lifespan, processes
        )

    @property
    def runner(self) -> str:
        config = self._llm.vllm_config
        timing = "asynchronous" if config.scheduler_config.async_scheduling else "synchronous"
        return f"{'V2' if config.use_v2_model_runner else 'V1'}, {timing}"

    @property
    def batch(self) -> int:
        return self._llm.batch

    @property
    def generates(self) -> bool:
        """False for an embedding, reranking or classifying model."""
        return bool(self._llm.model_config.runner_type == "generate")

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def loss(self) -> Loss:
        return await self.processes.loss(announced=self.is_dead)

    async def status(self) -> SchedulerStatus:
        return SchedulerStatus(*await self._ask_scheduler("status"))

    async def alone_per_token_s(self) -> float:
        return float(await self._ask_scheduler("planner.alone_per_token_s"))

    async def steer(self, k: K, lookup: bool, memory: bool) -> SpeculationState:
        return msgspec.convert(
            await self._ask_scheduler("planner.steer", k, lookup, memory), SpeculationState
        )

    async def remembered(self) -> object:
        return await self._ask_scheduler("planner.remembered")

    async def remember(self, snapshot: object) -> None:
        await self._ask_scheduler("planner.remember", snapshot)

    def on_answer(self, keep: Callable[[list[int], list[int]], None]) -> None:
        self._llm.on_answer = keep

    async def reload_drafter(self, folder: str) -> str | None:
        """Returns what went wrong, if anything."""
        problem: str | None = await self._ask_scheduler("planner.reload_drafter", folder)
        return problem

    async def calibrate(self, options: Mapping[str, object], budget_s: float) -> None:
        """Teach the controller what steps cost, from an earlier start's profile or from a new one."""
        cache = ProfileCache(options, budget_s)
        if not (steps := cache.read()):
            steps = msgspec.convert(
                await self._llm.engine_core.call_utility_async(PROFILE, budget_s), list[Step]
            )
            cache.write(steps)
        await self._ask_scheduler("planner.calibrate", msgspec.to_builtins(steps))

    async def knowledge(self) -> Knowledge:
        return msgspec.convert(await self._ask_scheduler("planner.controller.knowledge"), Knowledge)

    async def adopt(self, knowledge: Knowledge) -> None:
        await self._ask_scheduler("planner.adopt", msgspec.to_builtins(knowledge))

    async def link(self, host: str, port: int, pool: str, secret: bytes) -> None:
        """Have the engine take its drafts from this replica of its pool."""
        await self._ask_scheduler("planner.drafter.link", host, port, pool, secret.hex())

    async def check_health(self) -> None:
        self._sandbox.check_health()
        await self._llm.check_health()

    def shutdown(self) -> None:
        self._sandbox.close()
        self._llm.shutdown()

    async def _ask_scheduler(self, method: str, *arguments: object) -> Any:
        return await self._llm.engine_core.call_utility_async(UTILITY, method, arguments)
