"""vLLM's engine and its own OpenAI application, started as `vllm serve` starts them but with no socket."""

import argparse
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import msgspec
from starlette.types import ASGIApp
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from autoscale.speculation import Knowledge
from configs.errors import UserError
from configs.schema.fleet import K, suggestion
from serve.engine.api.llm import TappedLLM
from serve.engine.api.parsers import pace_parsers
from serve.engine.api.preparation import LargeRequestsTakeTurns
from serve.engine.api.processes import Processes
from serve.engine.api.request_errors import handle_errors
from serve.engine.api.request_validation import bound_validation
from serve.engine.api.tenants import separate_media
from serve.engine.api.text_limit import limit_text
from serve.engine.grammars.trial import Trials
from serve.engine.options import command_line
from serve.engine.scheduling.engine_core import UTILITY
from serve.gateway import VLLM_KEY_VARIABLE
from serve.protocol.frames import Loss
from serve.protocol.reports import SpeculationState
from serve.protocol.vitals import Pulse


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"vLLM refuses `engine`: {message}")


def parse_options(options: Mapping[str, object]) -> argparse.Namespace:
    parser = make_arg_parser(_Parser(allow_abbrev=False))
    flags = parser._option_string_actions
    known = {flag.lstrip("-").replace("-", "_") for flag in flags}
    for key in options:
        if key.partition(".")[0] not in known:
            raise UserError(
                f"vLLM has no option `{key}`; {suggestion(key, known, 'see `vllm serve --help`')}"
            )
    # Some switches have no `--no-` form, and are off unless given.
    words = [word for word in command_line(options) if word in flags or not word.startswith("--no-")]
    args: argparse.Namespace = parser.parse_args(words)
    validate_parsed_serve_args(args)
    return args


@dataclass(frozen=True)
class Engine:
    app: ASGIApp
    _llm: TappedLLM
    _trials: Trials
    _lifespan: contextlib.AsyncExitStack
    processes: Processes

    @classmethod
    async def start(cls, options: Mapping[str, object]) -> Self:
        args = parse_options(options)
        if args.tool_parser_plugin:
            ToolParserManager.import_tool_parser(args.tool_parser_plugin)
        if args.reasoning_parser_plugin:
            ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
        usage = UsageContext.OPENAI_API_SERVER  # vLLM's batch size defaults depend on it.
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(usage)
        os.environ.pop(VLLM_KEY_VARIABLE, None)  # The gateway checks that key, and does not pass it on.
        trials = Trials(config)
        llm = TappedLLM.from_vllm_config(
            config,
            usage_context=usage,
            enable_log_requests=args.enable_log_requests,
            disable_log_stats=args.disable_log_stats,
        )
        llm.try_grammars_with(trials)
        try:
            tasks = await llm.get_supported_tasks()
            app = build_app(args, tasks, llm.model_config)
            bound_validation()
            limit_text(llm.model_config.max_model_len)
            separate_media(llm.renderer)
            await init_app_state(llm, app.state, args, tasks)
            handle_errors(app)
            pace_parsers(app.state, llm.renderer.tokenizer)
            app.state.server = SimpleNamespace()  # vLLM tells it to exit; here, `check_health` does that job.
            lifespan = contextlib.AsyncExitStack()
            await lifespan.enter_async_context(app.router.lifespan_context(app))
        except BaseException:
            llm.shutdown()
            raise
        processes = Processes(llm.engine_core.resources.engine_manager.processes)
        return cls(LargeRequestsTakeTurns(app, llm.renderer), llm, trials, lifespan, processes)

    @property
    def runner(self) -> str:
        config = self._llm.vllm_config
        timing = "asynchronous" if config.scheduler_config.async_scheduling else "synchronous"
        return f"{'V2' if config.use_v2_model_runner else 'V1'}, {timing}"

    @property
    def batch(self) -> int:
        return self._llm.batch

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def loss(self) -> Loss:
        return await self.processes.loss(announced=self.is_dead)

    async def pulse(self) -> Pulse:
        return Pulse(*await self._ask_scheduler("pulse"))

    async def alone_per_token_s(self) -> float:
        return float(await self._ask_scheduler("planner.alone_per_token_s"))

    async def steer(self, k: K, lookup: bool) -> SpeculationState:
        return msgspec.convert(await self._ask_scheduler("planner.steer", k, lookup), SpeculationState)

    async def knowledge(self) -> Knowledge:
        return msgspec.convert(await self._ask_scheduler("planner.controller.knowledge"), Knowledge)

    async def adopt(self, knowledge: Knowledge) -> None:
        await self._ask_scheduler("planner.adopt", msgspec.to_builtins(knowledge))

    async def link(self, host: str, port: int, pool: str, secret: bytes) -> None:
        """Have the engine take its drafts from this replica of its pool."""
        await self._ask_scheduler("planner.drafter.link", host, port, pool, secret.hex())

    async def check_health(self) -> None:
        self._trials.check_health()
        await self._llm.check_health()

    def shutdown(self) -> None:
        self._trials.close()
        self._llm.shutdown()

    async def _ask_scheduler(self, method: str, *arguments: object) -> Any:
        return await self._llm.engine_core.call_utility_async(UTILITY, method, arguments)
