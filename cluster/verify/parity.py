"""Streams from the fleet while its K changes, checked token by token against plain vLLM.

Plain vLLM reads a whole greedy stream as a prompt, so one differing token does not hide the rest. A seeded
stream is compared with plain vLLM's up to their first difference. Batches of different shapes round
differently, so plain vLLM's own streams get the same checks, to show how many tokens may differ.
"""

import asyncio
import contextlib
import itertools
import operator
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from cluster.bench.traffic import Endpoint, session
from cluster.bench.workloads import Conversation
from cluster.common.client import FleetClient
from cluster.common.http import refusal_message
from cluster.verify.verdict import Agreement, Divergence, Drafting
from configs.errors import UserError
from configs.schema.fleet import Speculation
from serve.protocol.reports import SpeculationState

STREAMS, SEEDED_STREAMS = 8, 4  # In each round.
SEEDED_PROMPT_TOKENS = 48  # On a CPU, plain vLLM dies if it has to split a seeded prompt over two steps.
STEPS_AT_EACH_K = 4
_POLL_S = 0.01
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "return_token_ids": True}

Logprobs = Sequence[Mapping[int, float]]
"""For each token of a stream: its logprob, and that of the likeliest token at its position."""


@dataclass
class Stream:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    seed: int | None = None
    """With one, the stream is sampled at temperature 1. Otherwise it is greedy."""


async def stream_while_k_changes(
    fleet: Endpoint, speculation: Speculation | None, prompts: Sequence[Conversation], max_tokens: int
) -> tuple[list[Stream], Drafting | None]:
    """Stream one round at the file's K, then more until each of several Ks has been pinned mid-stream."""
    conversations = itertools.cycle(prompts)
    streams: list[Stream] = []
    client = FleetClient(fleet.url)

    async def round_of(steer: Callable[[asyncio.Future[Any]], Awaitable[None]] | None) -> None:
        async with session() as http:
            new = [Stream(await _tokenized(http, fleet, next(conversations))) for _ in range(STREAMS)]
            new += [
                Stream(each.prompt[-SEEDED_PROMPT_TOKENS:], seed=len(streams) + number)
                for number, each in enumerate(new[:SEEDED_STREAMS])
            ]
            running = asyncio.gather(*(_fill(http, fleet, stream, max_tokens) for stream in new))
            while not (running.done() or all(stream.tokens for stream in new)):
                await asyncio.wait([running], timeout=_POLL_S)
            await asyncio.gather(running, *([steer(running)] if steer else []))
        streams.extend(new)

    await round_of(None)
    if speculation is None:
        return streams, None
    top = speculation.max_k
    steps = dict.fromkeys((top, 0, (top + 1) // 2, 1), 0)

    async def pin_each_k(running: asyncio.Future[Any]) -> None:
        for k in sorted(steps, key=lambda k: steps[k] > 0):
            if running.done():
                return
            await asyncio.to_thread(client.set_k, fleet.model, k)
            before, taken = (await _state(client)).steps_by_k[k], 0
            while taken < STEPS_AT_EACH_K and not running.done():
                await asyncio.sleep(_POLL_S)
                taken = (await _state(client)).steps_by_k[k] - before
            steps[k] += taken
        await asyncio.to_thread(client.set_k, fleet.model, top)

    for _ in range(2 * len(steps)):
        if not all(steps.values()):
            await round_of(pin_each_k)
    state = await _state(client)
    await asyncio.to_thread(client.set_k, fleet.model, speculation.k)
    return streams, Drafting(steps, sum(state.drafted_tokens), sum(state.accepted_tokens))


async def stream_again(plain: Endpoint, streams: Sequence[Stream], max_tokens: int) -> list[Stream]:
    """Stream the same prompts from plain vLLM, at the same concurrency."""
    again = [Stream(stream.prompt) for stream in streams]
    async with session() as http:
        for start in range(0, len(again), STREAMS):
            await asyncio.gather(*(_fill(http, plain, each, max_tokens) for each in again[start:][:STREAMS]))
    return again


async def sample_again(
    plain: Endpoint, streams: Sequence[Stream], max_tokens: int, batch: int
) -> list[Stream]:
    """Stream the same prompts and seeds from plain vLLM. Each joins its batch once the last has a token."""
    again = [Stream(stream.prompt, seed=stream.seed) for stream in streams]
    async with session() as http:
        for start in range(0, len(again), batch):
            running = []
            for stream in again[start:][:batch]:
                running.append(filling := asyncio.create_task(_fill(http, plain, stream, max_tokens)))
                while not (stream.tokens or filling.done()):
                    await asyncio.wait([filling], timeout=_POLL_S)
            await asyncio.gather(*running)
    return again


def agreement(streams: Sequence[Stream], others: Sequence[Stream]) -> Agreement:
    compared = differing = 0
    for stream, other in zip(streams, others, strict=True):
        same = sum(itertools.takewhile(bool, map(operator.eq, stream.tokens, other.tokens)))
        differs = stream.tokens != other.tokens
        compared, differing = compared + same + differs, differing + differs
    return Agreement(len(streams), differing, compared)


async def compare_streams(plain: Endpoint, streams: Sequence[Stream]) -> tuple[int, list[Divergence]]:
    async with session() as http:
        async with _post(http, plain, "/tokenize", {"prompt": "a"}) as response:
            longest_prompt = (await response.json())["max_model_len"] - 1
        streams = [Stream(each.prompt, each.tokens[: longest_prompt - len(each.prompt)]) for each in streams]
        return divergences(streams, [await _logprobs(http, plain, stream) for stream in streams])


def divergences(streams: Sequence[Stream], logprobs: Sequence[Logprobs]) -> tuple[int, list[Divergence]]:
    """Count the tokens, and list those that differ. The same token after the same text counts once."""
    seen, found = set(), []
    for number, (stream, of_stream) in enumerate(zip(streams, logprobs, strict=True)):
        text = hash(tuple(stream.prompt))
        for position, (token, by_token) in enumerate(zip(stream.tokens, of_stream, strict=True)):
            text, best = hash((text, token)), max(by_token, key=by_token.__getitem__)
            if text not in seen and (gap := by_token[best] - by_token[token]) != 0:
                found.append(Divergence(number, position, token, best, gap))
            seen.add(text)
    return len(seen), found


async def _logprobs(http: aiohttp.ClientSession, plain: Endpoint, stream: Stream) -> Logprobs:
    if not stream.tokens:
        return []
    request = {"prompt": stream.prompt + stream.tokens, "max_tokens": 1, "prompt_logprobs": 1}
    async with _post(http, plain, "/v1/completions", request) as response:
        (choice,) = (await response.json())["choices"]
    return [
        {int(token): entry["logprob"] for token, entry in by_token.items()}
        for by_token in choice["prompt_logprobs"][len(stream.prompt) :]
    ]


async def _state(client: FleetClient) -> SpeculationState:
    (model,) = (await asyncio.to_thread(client.report)).models
    if not (model.replicas and model.replicas[0].speculation):
        raise UserError(f"the replica of {model.name} has stopped answering")
    return model.replicas[0].speculation


async def _tokenized(http: aiohttp.ClientSession, endpoint: Endpoint, messages: Conversation) -> list[int]:
    async with _post(http, endpoint, "/tokenize", {"messages": messages}) as response:
        return list((await response.json())["tokens"])


async def _fill(http: aiohttp.ClientSession, endpoint: Endpoint, stream: Stream, max_tokens: int) -> None:
    request = {"prompt": stream.prompt, "max_tokens": max_tokens, "stream": True, **_GREEDY}
    if stream.seed is not None:
        request |= {"temperature": 1, "seed": stream.seed}
    finished = False
    async with _post(http, endpoint, "/v1/completions", request) as response:
        async for line in response.content:
            if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                chunk = msgspec.json.decode(data)
                if chunk.get("error"):
                    raise UserError(f"a stream failed: {refusal_message(endpoint.url, 200, data)}")
                for choice in chunk["choices"]:
                    stream.tokens += choice.get("token_ids") or []
                    finished |= bool(choice.get("finish_reason"))
    if not finished:
        raise UserError("a stream was cut off before its end")


@contextlib.asynccontextmanager
async def _post(
    http: aiohttp.ClientSession, endpoint: Endpoint, path: str, request: dict[str, Any]
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with http.post(endpoint.url + path, json={"model": endpoint.model, **request}) as response:
            if response.status != 200:
                raise UserError(refusal_message(endpoint.url, response.status, await response.read()))
            yield response
    except (aiohttp.ClientError, TimeoutError) as error:
        raise UserError(f"{endpoint.url}{path} stopped answering: {error!r}") from None
