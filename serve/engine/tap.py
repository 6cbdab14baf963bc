"""Between vLLM's engine and its OpenAI server: tells the exchange of admissions and token ids."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMValidationError
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM

from serve.errors import Refusal
from serve.exchange import current_exchange
from serve.frames import Tokens


class TappedLLM(AsyncLLM):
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
        return outputs

    async def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[RequestOutput, None]:
        exchange = current_exchange.get()
        prompt, first = next(exchange.prompt_numbers), True
        async with contextlib.aclosing(super().generate(*args, **kwargs)) as outputs:
            async for output in outputs:
                for choice in output.outputs:
                    prompt_ids = output.prompt_token_ids if first else None
                    exchange.record(Tokens(prompt, choice.index, list(choice.token_ids), prompt_ids))
                    first = False
                yield output

    def _refuse_what_would_kill_the_engine(self, params: Any) -> None:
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
