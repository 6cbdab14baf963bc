"""Between vLLM's engine and its OpenAI server: tells the exchange of admissions, token ids and the end."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from serve.engine.replay import Replay
from serve.engine.resuming import GENERATED
from serve.errors import Refusal
from serve.exchange import Exchange, current_exchange
from serve.frames import Tokens

_replay: contextvars.ContextVar[Replay | None] = contextvars.ContextVar("replay", default=None)


class TappedLLM(AsyncLLM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        submit, processor = self.engine_core.add_request_async, self.output_processor

        async def submit_continued(request: EngineCoreRequest) -> None:
            replay = _replay.get()
            if continued := replay.continued(request, processor) if replay else request:
                await submit(continued)

        self.engine_core.add_request_async = submit_continued

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = current_exchange.get()
        try:
            self._refuse_what_would_kill_the_engine(params)
            outputs = await super().add_request(request_id, prompt, params, *args, **kwargs)
        except Exception as error:
            described = create_error_response(error).error
            exchange.refuse(Refusal(described.code, described.message, described.param))
            raise
        exchange.admit()
        return _replay.get() or outputs

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[RequestOutput, None]:
        exchange = current_exchange.get()
        prompt = next(exchange.prompt_numbers)
        record = exchange.earlier_tokens.get(prompt)
        _replay.set(replay := Replay(record) if record else None)
        first = not replay
        try:
            async with contextlib.aclosing(super().generate(*args, **kwargs)) as outputs:
                async for output in outputs:
                    if replay:
                        replay.restore_cached(output)
                    if replay and replay.is_replaying:
                        await asyncio.sleep(0)  # A long replay must not hold up other streams.
                    else:
                        _record(exchange, prompt, output, first)
                    first = False
                    yield output
        except Exception:
            if self.errored:
                exchange.lose()
            raise

    def _refuse_what_would_kill_the_engine(self, params: Any) -> None:
        if GENERATED in (getattr(params, "extra_args", None) or ()):
            raise VLLMValidationError(f"{GENERATED} is reserved", parameter="vllm_xargs")
        # V1's rejection sampler takes these few logprobs for the whole vocabulary's, and crashes.
        config = self.vllm_config
        if (
            getattr(params, "logprob_token_ids", None)
            and config.speculative_config
            and not config.use_v2_model_runner
        ):
            raise VLLMValidationError(
                "logprob_token_ids is not supported with speculative decoding; use top_logprobs",
                parameter="logprob_token_ids",
            )


def _record(exchange: Exchange, prompt: int, output: RequestOutput, first: bool) -> None:
    for choice in output.outputs:
        if choice.finish_reason == "abort":  # No client asked for that: the engine was told to stop.
            exchange.lose()
        logprobs = choice.logprobs and [
            [(token, each.logprob, each.rank, each.decoded_token) for token, each in place.items()]
            for place in choice.logprobs
        ]
        exchange.record(
            Tokens(
                prompt,
                choice.index,
                list(choice.token_ids),
                output.prompt_token_ids if first else None,
                (output.num_cached_tokens, output.num_cache_creation_tokens) if first else None,
                choice.finish_reason,
                choice.stop_reason,
                logprobs or None,
            )
        )
        first = False
