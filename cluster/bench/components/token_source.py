"""A simulated target for the gateway's benchmark: no model, only chunks sent on time."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope, Send

from serve.protocol.asgi import current_request, run_unqueued
from serve.protocol.frames import Tokens
from serve.ray.replica_port import bind_to_node_address

_CHUNK = (  # The size of a vLLM chunk. Its text is the time at which it was due.
    b'data: {"id":"chatcmpl-0000000000000000","object":"chat.completion.chunk","created":1700000000,"model":'
    b'"simulated","choices":[{"index":0,"delta":{"content":"%f"},"logprobs":null,"finish_reason":null}]}\n\n'
)


def due_time(chunk: bytes) -> float:
    return float(chunk.partition(b'"content":"')[2].partition(b'"')[0])


class TokenSource:
    def __init__(self) -> None:
        bind_to_node_address()

    async def respond(self, call: bytes) -> AsyncIterator[bytes]:
        async for frame in run_unqueued(_stream, call):
            yield frame


async def _stream(_scope: Scope, receive: Receive, send: Send) -> None:
    request, asgi_request = json.loads((await receive())["body"]), current_request.get()
    asgi_request.admit()
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
    )
    period_s = 1 / request["tokens_per_s"]
    first_step = math.ceil(time.monotonic() / period_s)  # As in an engine, all streams get a token at once.
    for step in range(first_step, first_step + request["max_tokens"]):
        if (wait_s := step * period_s - time.monotonic()) > 0:
            await asyncio.sleep(wait_s)
        asgi_request.generating().generated += 1
        asgi_request.record(Tokens(0, 0, [step]))
        await send({"type": "http.response.body", "body": _CHUNK % (step * period_s), "more_body": True})
    await send({"type": "http.response.body"})
