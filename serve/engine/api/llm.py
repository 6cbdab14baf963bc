"""vLLM's `AsyncLLM`, extended to report a request's admission, token ids and end to its `AsgiRequest`."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM

from serve.engine.api.extra_fields import current_extras
from serve.engine.api.feeder import Feeder
from serve.engine.api.replay import Replay
from serve.engine.api.sampler_limits import allow_options_with_drafts, check_sampling
from serve.engine.grammars.sandbox import GrammarSandbox
from serve.engine.hints import with_hints
from serve.engine.patches.install import patch
from serve.engine.patches.request_errors import refusal_for
from serve.engine.tenants import with_tenant
from serve.protocol.asgi import AsgiRequest, current_request
from serve.protocol.frames import Tokens

_replay: contextvars.ContextVar[Replay | None] = contextvars.ContextVar("replay", default=None)


class FleetLLM(AsyncLLM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._feeder = Feeder(self.engine_core.add_request_async, self.output_processor, self.batch)
        self.tenants = self._feeder.tenants
        self.on_answer: Callable[[list[int], list[int]], None] | None = None
        """Given the prompt and the answer of each request that may be learned from."""
        patch(self.engine_core, "add_request_async", self._submit)
        allow_options_with_drafts()
        process = self.input_processor.process_inputs

        def process_and_check(*args: Any, **kwargs: Any) -> EngineCoreRequest:
            request = process(*args, **kwargs)
            if request.sampling_params:
                check_sampling(request.sampling_params, self.vllm_config)
            return request

        patch(self.input_processor, "process_inputs", process_and_check)

    @property
    def batch(self) -> int:
        config = self.vllm_config
        return int(config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size)

    def use_sandbox(self, sandbox: GrammarSandbox) -> None:
        self._sandbox = sandbox
        patch(self.input_processor, "structured_outputs_config", None)  # Turns off vLLM's own validation.

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        asgi_request = current_request.get()
        asgi_request.prepared.set()
        try:
            async with self._feeder.sequences_of(asgi_request).adding_prompt():
                if grammar := getattr(params, "structured_outputs", None):
                    params.structured_outputs = await self._sandbox.validated(
                        grammar, asgi_request.call.tenant
                    )
                outputs = await super().add_request(request_id, prompt, params, *args, **kwargs)
        except Exception as error:
            if not self.errored:
                asgi_request.fail(refusal_for(error))
            raise
        return _replay.get() or outputs

    def generate(self, *args: Any, **kwargs: Any) -> AsyncGenerator[RequestOutput, None]:
        """vLLM calls it for all of a request's prompts before it reads any, so they can be counted here."""
        asgi_request = current_request.get()
        prompt = self._feeder.sequences_of(asgi_request).expect_prompt()
        return self._recorded(asgi_request, prompt, super().generate(*args, **kwargs))

    def encode(self, *args: Any, **kwargs: Any) -> AsyncGenerator[PoolingRequestOutput, None]:
        """What `generate` is to a model that generates, this is to one that embeds or scores."""
        self._feeder.sequences_of(current_request.get()).expect_prompt()
        return self._pooled(super().encode(*args, **kwargs))

    async def _pooled(
        self, outputs: AsyncGenerator[PoolingRequestOutput, None]
    ) -> AsyncGenerator[PoolingRequestOutput, None]:
        with self._failing_over(current_request.get()):
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    yield output

    async def _recorded(
        self, asgi_request: AsgiRequest, prompt: int, outputs: AsyncGenerator[RequestOutput, None]
    ) -> AsyncGenerator[RequestOutput, None]:
        record = asgi_request.earlier_tokens.get(prompt)
        _replay.set(replay := Replay(record) if record else None)
        first, extras = not replay, current_extras.get()
        answer: list[int] = []
        with self._failing_over(asgi_request):
            async with contextlib.aclosing(outputs):
                async for output in outputs:
                    if replay:
                        replay.restore_cached(output)
                    if replay and replay.is_replaying:
                        await asyncio.sleep(0)  # A long replay must not hold up other streams.
                    else:
                        _record(asgi_request, prompt, output, first)
                    first = False
                    for choice in output.outputs:
                        if extras.prediction:
                            extras.follow(prompt, choice.index, list(choice.token_ids))
                        if self.on_answer and extras.may_learn and not choice.index:
                            answer += choice.token_ids
                            if choice.finish_reason in ("stop", "length"):
                                self.on_answer(output.prompt_token_ids or [], answer)
                    yield output

    @contextlib.contextmanager
    def _failing_over(self, asgi_request: AsgiRequest) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.errored:
                asgi_request.lose()
            raise

    async def _submit(self, request: EngineCoreRequest) -> None:
        replay, extras = _replay.get(), current_extras.get()
        if (
            request.lora_request or request.mm_features
        ):  # The drafter is the base model's, and reads only text.
            extras.may_learn = False
        if continued := replay.continued(request, self.output_processor) if replay else request:
            await self._feeder.sequences_of(current_request.get()).submit(
                with_hints(with_tenant(continued), extras.prediction, extras.user), is_resumed=bool(replay)
            )


def _record(asgi_request: AsgiRequest, prompt: int, output: RequestOutput, first: bool) -> None:
    for choice in output.outputs:
        if choice.finish_reason == "abort":  # No client asked for that: the engine was told to stop.
            asgi_request.lose()
        logprobs = choice.logprobs and [
            [(token, each.logprob, each.rank, each.decoded_token) for token, each in place.items()]
            for place in choice.logprobs
        ]
        asgi_request.record(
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
