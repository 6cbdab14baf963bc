"""Replays a lost replica's tokens through vLLM's detokenizer and parsers, before the engine continues."""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason

from serve.engine.resuming import GENERATED
from serve.protocol.frames import Tokens


class Replay:
    """The replay of one prompt. It stands in for vLLM's output queue, and yields the old outputs first."""

    def __init__(self, record: Sequence[Tokens]) -> None:
        self._record = record
        self._outputs: deque[RequestOutput] = deque()
        self._choices: dict[str, int] = {}
        self._queue: Any = None
        self.is_replaying = False
        """Whether the last output that was taken is an old one."""

    def continued(self, request: EngineCoreRequest, processor: Any) -> EngineCoreRequest | None:
        """The request as the engine should get it, or None if this choice had ended."""
        if not self._choices:
            self._play(request, processor)
        if request.request_id not in processor.request_states:
            return None
        choice = self._choices[request.request_id]
        generated = [token for tokens in self._record if tokens.choice == choice for token in tokens.ids]
        params = request.sampling_params = copy.copy(request.sampling_params)
        params.extra_args = {**(params.extra_args or {}), GENERATED: generated}
        return request

    def restore_cached(self, output: RequestOutput) -> None:
        """Report in `usage` the cache hits of the request's first attempt."""
        output.num_cached_tokens, output.num_cache_creation_tokens = self._record[0].cached or (None, None)

    def get_nowait(self) -> Any:
        self.is_replaying = bool(self._outputs)
        return self._outputs.popleft() if self._outputs else self._queue.get_nowait()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def _play(self, request: EngineCoreRequest, processor: Any) -> None:
        """Replay all choices before any reaches the engine, so that old and new outputs do not mix."""
        state = processor.request_states[request.request_id]
        self._queue = state.queue
        if problem := self._obstacle(request):
            processor.abort_requests([self._queue.request_id], internal=True)
            raise VLLMValidationError(problem)
        ids = list(state.parent_req.child_requests) if state.parent_req else [request.request_id]
        states = {each.request_index: each for each in map(processor.request_states.get, ids)}
        self._choices = {each.request_id: index for index, each in states.items()}
        for each in states.values():
            each.queue = None  # The processor then returns its outputs, where a queue would merge them.
        for tokens in self._record:
            old = _engines_output(states[tokens.choice].request_id, tokens)
            for output in processor.process_outputs([old]).request_outputs:
                if tokens.logprobs is not None:
                    output.outputs[0].logprobs = [
                        {token: Logprob(*rest) for token, *rest in place} for place in tokens.logprobs
                    ]
                self._outputs.append(output)
        for each in states.values():
            each.queue, each.is_prefilling = self._queue, True

    def _obstacle(self, request: EngineCoreRequest) -> str | None:
        if request.prompt_token_ids != self._record[0].prompt_ids:
            return "this replica makes other tokens of the prompt"
        if request.sampling_params.prompt_logprobs is not None:
            return "the prompt's logprobs were lost"
        return None


def _engines_output(request_id: str, tokens: Tokens) -> EngineCoreOutput:
    if tokens.finish_reason is None or isinstance(tokens.stop_reason, str):  # The detokenizer finds a string.
        return EngineCoreOutput(request_id, list(tokens.ids))
    reason = FinishReason[tokens.finish_reason.upper()]
    return EngineCoreOutput(
        request_id, list(tokens.ids), finish_reason=reason, stop_reason=tokens.stop_reason
    )
