"""Sends a scenario to an OpenAI-compatible endpoint, and times each answer."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import aiohttp
import msgspec

from cluster.bench.scenario import Phase, Replay, Scenario
from cluster.bench.workloads import Conversation, load_prompts
from cluster.common.http import key_headers, redirect_error, refusal_message
from cluster.common.urls import base_url, with_https_note
from configs.errors import UserError

SILENCE_LIMIT_S = 900
CHARACTERS_PER_TOKEN = 4.5  # In English.


@dataclass(frozen=True)
class Answer:
    tokens: int
    first_token_s: float
    total_s: float
    text: str = field(default="", repr=False)

    @property
    def per_token_s(self) -> float | None:
        return (self.total_s - self.first_token_s) / (self.tokens - 1) if self.tokens > 1 else None


@dataclass(frozen=True)
class PhaseRun:
    seconds: float
    answers: list[Answer]
    """In the order sent."""
    failures: list[str]
    """Each is `KIND: DETAIL`. The detail is the server's, and may quote a prompt."""
    refused_after_s: list[float] = field(default_factory=list)
    """How long each request that was rejected with `Retry-After` had waited."""


class _Busy(UserError):
    """The server rejected the request with `Retry-After`."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    extra: Mapping[str, object] = field(default_factory=dict)
    """Further fields for every request."""
    headers: Mapping[str, str] = field(default_factory=dict)


def session() -> aiohttp.ClientSession:
    """The session for generating load. It keeps the rules of `common.http`."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_LIMIT_S),
        headers=key_headers(),
        trust_env=False,
        read_bufsize=1 << 20,
        middlewares=[_refuse_redirects],
    )


async def _refuse_redirects(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    response = await handler(request)
    if 300 <= response.status < 400:
        response.close()
        raise redirect_error(str(request.url.origin()), response.headers.get("location", ""))
    return response


async def send(
    endpoint: Endpoint, scenario: Scenario, repeat: int, on_answer: Callable[[], None]
) -> list[PhaseRun]:
    """Run each phase. The repeat's number fixes which prompts are sent, and when they arrive."""
    async with session() as http:
        return [await _run_phase(http, endpoint, phase, repeat, on_answer) for phase in scenario.phases]


async def _run_phase(
    http: aiohttp.ClientSession, endpoint: Endpoint, phase: Phase, repeat: int, on_answer: Callable[[], None]
) -> PhaseRun:
    prompts, arrivals = load_prompts(phase.workload), random.Random(repeat)
    slots = asyncio.Semaphore(phase.concurrency or phase.requests)
    refused_after_s = []

    async def outcome_of(number: int) -> Answer | str:
        sent = time.perf_counter()
        try:
            place = repeat * phase.requests + number
            if isinstance(phase, Replay):
                return await _replay(http, endpoint, phase, prompts, place)
            return await ask(http, endpoint, phase, prompts[place % len(prompts)])
        except (UserError, aiohttp.ClientError, TimeoutError, ValueError) as error:
            if isinstance(error, _Busy):
                refused_after_s.append(time.perf_counter() - sent)
            return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        finally:
            slots.release()
            on_answer()

    began = due = time.perf_counter()
    asking = []
    for number in range(phase.requests):
        await slots.acquire()
        if phase.rate and number:
            due = (
                began + phase.schedule[number][0]
                if isinstance(phase, Replay)
                else due + arrivals.expovariate(phase.rate)
            )
            await asyncio.sleep(due - time.perf_counter())
        asking.append(asyncio.create_task(outcome_of(number)))
    outcomes = await asyncio.gather(*asking)
    answers = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    if not answers:
        problem = f"every request of {phase.label} failed: {outcomes[0]}"
        raise UserError(with_https_note(problem, endpoint.url))
    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    return PhaseRun(time.perf_counter() - began, answers, failures, refused_after_s)


async def _replay(
    http: aiohttp.ClientSession, endpoint: Endpoint, phase: Replay, prompts: list[Conversation], place: int
) -> Answer:
    """The prompt is the workload's, in an order of its own, so that it is not found in a cache."""
    _, prompt_tokens, answer_tokens = phase.schedule[place % phase.requests]
    size, chance, text = int(prompt_tokens * CHARACTERS_PER_TOKEN), random.Random(place), f"{place}."
    while len(text) < size:
        text += f" {chance.choice(prompts)[-1]['content']}"
    to_the_end = replace(endpoint, extra={**endpoint.extra, "ignore_eos": True})
    sized = phase.model_copy(update={"max_tokens": answer_tokens})
    return await ask(http, to_the_end, sized, [{"role": "user", "content": text[:size]}])


async def ask(
    http: aiohttp.ClientSession, endpoint: Endpoint, phase: Phase, messages: Conversation
) -> Answer:
    request = {
        "model": endpoint.model,
        "messages": messages,
        "max_tokens": phase.max_tokens,
        "temperature": phase.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
        **endpoint.extra,
    }
    began, first_token_s, tokens = time.perf_counter(), None, None
    url, text = f"{base_url(endpoint.url)}/v1/chat/completions", ""
    async with http.post(url, json=request, headers=endpoint.headers) as response:
        if response.status != 200:
            kind = _Busy if "retry-after" in response.headers else UserError
            said = refusal_message(endpoint.url, response.status, await response.read())
            raise kind(f"HTTP {response.status}: {said}")
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not data.startswith(b"{"):
                continue
            chunk = msgspec.json.decode(data)
            if chunk.get("error"):
                raise UserError(f"an error in the stream: {refusal_message(endpoint.url, 200, data)}")
            if first_token_s is None and any(map(_says_something, chunk.get("choices") or ())):
                first_token_s = time.perf_counter() - began
            text += "".join(
                (each.get("delta") or {}).get("content") or "" for each in chunk.get("choices") or ()
            )
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if tokens is None or first_token_s is None:
        raise UserError("the stream ended without its usage, so its tokens cannot be counted")
    return Answer(tokens, first_token_s, time.perf_counter() - began, text)


def _says_something(choice: dict[str, dict[str, object]]) -> bool:
    """A chunk with only a role may be sent before any token exists."""
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason")) or any(value for key, value in delta.items() if key != "role")
