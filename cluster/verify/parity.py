"""Greedy streams from the fleet while its K changes, and plain vLLM's opinion of each of their tokens."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from cluster.bench.traffic import Endpoint, session
from cluster.bench.workloads import Conversation
from cluster.client import FleetClient, refusal_message
from cluster.verify.verdict import Divergence, Drafting
from configs.errors import UserError
from configs.fleet import Speculation
from serve.reports import SpeculationState

STREAMS = 8
STEPS_AT_EACH_K = 4
TOP_LOGPROBS = 20
_POLL_S = 0.01
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "return_token_ids": True}

Continuation = list[tuple[int, dict[int, float]]]
"""Greedy tokens, each with the logprobs of the likeliest at its position."""


@dataclass
class Stream:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)


async def stream_while_k_changes(
    fleet: Endpoint, speculation: Speculation | None, prompts: Sequence[Conversation], max_tokens: int
) -> tuple[list[Stream], Drafting | None]:
    """Rounds of streams, until each K has been pinned in the middle of one, and a round at the file's K."""
    conversations = itertools.cycle(prompts)
    streams: list[Stream] = []
    client = FleetClient(fleet.url)

    async def round_of(steer: Callable[[asyncio.Future[Any]], Awaitable[None]] | None) -> None:
        async with session() as http:
            new = [Stream(await _tokenized(http, fleet, next(conversations))) for _ in range(STREAMS)]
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


async def compare_streams(plain: Endpoint, streams: Sequence[Stream], tolerance: float) -> list[Divergence]:
    async with session() as http:

        async def continuation(prompt: list[int], count: int) -> Continuation:
            request = {"prompt": prompt, "max_tokens": count, "logprobs": TOP_LOGPROBS, **_GREEDY}
            request["return_tokens_as_token_ids"] = True
            async with _post(http, plain, "/v1/completions", request) as response:
                (choice,) = (await response.json())["choices"]
            return [
                (token, {int(name.removeprefix("token_id:")): value for name, value in top.items()})
                for token, top in zip(choice["token_ids"], choice["logprobs"]["top_logprobs"], strict=True)
            ]

        found = await asyncio.gather(
            *(divergences(number, stream, continuation, tolerance) for number, stream in enumerate(streams))
        )
    return [each for of_stream in found for each in of_stream]


async def divergences(
    number: int,
    stream: Stream,
    continuation: Callable[[list[int], int], Awaitable[Continuation]],
    tolerance: float,
) -> list[Divergence]:
    """After a near-tie the reference goes on from our token, so that the rest is checked too."""
    found: list[Divergence] = []
    done = 0
    while done < len(stream.tokens) and all(each.is_near_tie(tolerance) for each in found):
        theirs = await continuation(stream.prompt + stream.tokens[:done], len(stream.tokens) - done)
        if not theirs:
            raise UserError("plain vLLM answered with no tokens")
        for ours, (token, logprobs) in zip(stream.tokens[done:], theirs, strict=False):
            done += 1
            if ours != token:
                gap = logprobs[token] - logprobs[ours] if ours in logprobs else None
                found.append(Divergence(number, done - 1, ours, token, gap))
                break
    return found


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
