"""Sends a request's sequences to the engine, and limits how many of them run at once."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason

from serve.engine.api.metering import Meter, discount_queueing
from serve.engine.grammars.guard import DEAD_END, TOO_SLOW
from serve.engine.patches.install import patch
from serve.engine.tenants import RecentTenants
from serve.protocol.admission import sequences_at_once
from serve.protocol.asgi import AsgiRequest
from serve.protocol.errors import Refusal

MAX_LOGPROBS = 1 << 20
"""The most that one answer may hold. Each takes a few hundred bytes until it is sent."""
SHARED_PART, FEWEST_AT_ONCE = 16, 4


class Feeder:
    def __init__(
        self, send: Callable[[EngineCoreRequest], Awaitable[None]], processor: Any, batch: int
    ) -> None:
        """`processor` is vLLM's output processor. Only it sees a choice end in an unstreamed answer."""
        self.send, self.tenants = send, RecentTenants()
        self._alone = sequences_at_once(batch)
        self._shared = min(self._alone, max(FEWEST_AT_ONCE, batch // SHARED_PART))
        self.unfinished = processor.request_states
        self.in_engine: dict[str, Sequences] = {}
        self._by_asgi_request: dict[AsgiRequest, Sequences] = {}
        process = processor.process_outputs

        def process_and_follow(outputs: list[EngineCoreOutput], *args: Any, **kwargs: Any) -> Any:
            for output in outputs:
                if (
                    output.events
                    and (sequences := self.in_engine.get(output.request_id))
                    and sequences.is_batch
                ):
                    discount_queueing(output, self.unfinished.get(output.request_id))
            processed = process(outputs, *args, **kwargs)
            for output in outputs:
                if sequences := self.in_engine.get(output.request_id):
                    sequences.follow(output)
            return processed

        patch(processor, "process_outputs", process_and_follow)

    def has_room(self, tenant: str, running: int) -> bool:
        """Every sequence makes each step longer, so beside other tenants a request runs only a few."""
        return running < self._shared or (running < self._alone and not self.tenants.has_neighbour(tenant))

    def sequences_of(self, asgi_request: AsgiRequest) -> "Sequences":
        if asgi_request not in self._by_asgi_request:
            self._by_asgi_request[asgi_request] = Sequences(self, asgi_request)
            asgi_request.when_ended(lambda: self._by_asgi_request.pop(asgi_request).close())
        return self._by_asgi_request[asgi_request]


class Sequences:
    """One request's sequences: each choice of each of its prompts."""

    def __init__(self, feeder: Feeder, asgi_request: AsgiRequest) -> None:
        self._feeder, self._asgi_request = feeder, asgi_request
        self._prompts = self._added_prompts = self._logprobs = 0
        self._adding = asyncio.Lock()
        self._running: set[str] = set()
        self._waiting: deque[EngineCoreRequest] = deque()
        self._sending: set[asyncio.Task[None]] = set()
        self._awaits_first_token = False
        self._meter = Meter()
        self.is_batch = asgi_request.call.is_batch

    def expect_prompt(self) -> int:
        """Returns the prompt's index."""
        self._prompts += 1
        return self._prompts - 1

    @contextlib.asynccontextmanager
    async def adding_prompt(self) -> AsyncIterator[None]:
        """One at a time, so that a request with many prompts does not block the event loop."""
        async with self._adding:
            yield
            self._added_prompts += 1
            self._admit_if_ready()
            if self._added_prompts < self._prompts:
                await asyncio.sleep(0)

    async def submit(self, request: EngineCoreRequest, is_resumed: bool) -> None:
        self._meter.expect(request, is_resumed)
        params = request.sampling_params
        if params and params.structured_outputs and not self._running:
            self._awaits_first_token = True  # A grammar may allow no token, which must get a 400.
        if params and params.prompt_logprobs is not None:
            self._count_logprobs(len(request.prompt_token_ids or ()) * (params.prompt_logprobs + 1))
        if not self._waiting and self._has_room():
            self._mark_running(request)
            await self._feeder.send(request)
        else:
            self._waiting.append(request)

    def follow(self, output: EngineCoreOutput) -> None:
        self._feeder.tenants.note(self._asgi_request.call.tenant)
        if output.finish_reason == FinishReason.ERROR and output.stop_reason in (DEAD_END, TOO_SLOW):
            self._asgi_request.fail(Refusal(400, output.stop_reason, "structured_outputs"))
        if self._awaits_first_token:
            self._awaits_first_token = False
            self._admit_if_ready()
        self._meter.count(output, self._asgi_request.generating())
        if output.new_logprobs is not None and not self._asgi_request.is_streaming:
            self._count_logprobs(output.new_logprobs.logprobs.size)
        if output.request_id not in self._feeder.unfinished:
            self._running.remove(output.request_id)
            del self._feeder.in_engine[output.request_id]
            while self._waiting and self._has_room():
                self._mark_running(request := self._waiting.popleft())
                self._sending.add(task := asyncio.create_task(self._send_unless_aborted(request)))
                task.add_done_callback(self._sending.discard)

    def close(self) -> None:
        self._waiting.clear()
        while self._running:
            del self._feeder.in_engine[self._running.pop()]

    def _has_room(self) -> bool:
        return self._feeder.has_room(self._asgi_request.call.tenant, len(self._running))

    def _admit_if_ready(self) -> None:
        if self._added_prompts == self._prompts and not self._awaits_first_token:
            self._asgi_request.admit()

    def _mark_running(self, request: EngineCoreRequest) -> None:
        self._running.add(request.request_id)
        self._feeder.in_engine[request.request_id] = self

    async def _send_unless_aborted(self, request: EngineCoreRequest) -> None:
        if request.request_id in self._feeder.unfinished:
            await self._feeder.send(request)

    def _count_logprobs(self, count: int) -> None:
        self._logprobs += count
        if self._logprobs > MAX_LOGPROBS:
            limit = f"the limit of {MAX_LOGPROBS:,} log probabilities"
            self._asgi_request.fail(Refusal(400, f"the answer passes {limit}; ask for fewer", "logprobs"))
