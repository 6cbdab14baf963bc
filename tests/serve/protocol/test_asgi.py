import asyncio
import json

from serve.protocol.asgi import AsgiRequest, current_request
from serve.protocol.errors import Refusal
from serve.protocol.frames import Call, Tokens

CALL = Call("POST", "/v1/completions", [], b"{}")
START = {"type": "http.response.start", "status": 200, "headers": []}


def chunk(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


def frames_of(app):
    async def collect():
        return [frame async for frame in AsgiRequest(CALL).frames(app)]

    return asyncio.run(collect())


def test_chunks_that_wait_leave_together_with_their_tokens():
    async def app(scope, receive, send):
        current_request.get().admit()
        await send(START)
        for step in ([1, 2], [3]):
            for token in step:
                current_request.get().record(Tokens(0, 0, [token]))
                await send(chunk(b"%d" % token))
            await asyncio.sleep(0.01)
        await send(chunk(b"done", more=False))

    seen = [
        (f.status, f.body, [n for tokens in f.tokens for n in tokens.ids], f.last) for f in frames_of(app)
    ]
    assert seen == [(200, b"12", [1, 2], False), (None, b"3", [3], False), (None, b"done", [], True)]


def test_a_stream_that_the_engine_refuses_gets_the_refusals_status():
    async def app(scope, receive, send):
        await send(START)
        await send(chunk(b"created"))
        await asyncio.sleep(0.01)
        current_request.get().fail(Refusal(400, "no min_p"))
        await send(chunk(b"", more=False))

    (frame,) = frames_of(app)
    assert (frame.status, json.loads(frame.body)["error"]["message"]) == (400, "no min_p")


def test_a_failure_mid_stream_ends_it_with_an_error_event():
    async def app(scope, receive, send):
        current_request.get().admit()
        await send(START)
        await asyncio.sleep(0.01)
        raise RuntimeError

    assert json.loads(frames_of(app)[-1].body.removeprefix(b"data: "))["error"]["code"] == 500
