"""Writes a replica's frames to the client, and stops the request if the client disconnects."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve.gateway.access_log import CLIENT_LEFT, current_record
from serve.protocol.errors import Refusal
from serve.protocol.frames import Frame

PAD_AFTER_S = 4.0  # Just under a heartbeat. Most streams have ended by then.
_PADDING = Frame((b":" + b" " * 4093 + b"\n\n") * 64)  # 256 KiB of SSE comments.


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Relay(Response):
    def __init__(self, frames: AsyncGenerator[Frame, None]) -> None:
        self._frames = frames

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relaying = asyncio.create_task(self._relay(scope["path"], send))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so this is a disconnect.
        try:
            await asyncio.wait((relaying, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            relaying.cancel()
        try:
            await relaying
        except asyncio.CancelledError:
            current_record.get().status = CLIENT_LEFT

    async def _relay(self, path: str, send: Send) -> None:
        started = False
        try:
            async with contextlib.aclosing(self._frames) as frames:
                async for frame in frames:
                    if frame.status is not None:
                        started = True
                        await send(
                            {"type": "http.response.start", "status": frame.status, "headers": frame.headers}
                        )
                    if frame.last:
                        # Sending the end gets this task cancelled, so let the generator finish first.
                        ending = frame.body
                    elif frame.body:
                        await send({"type": "http.response.body", "body": frame.body, "more_body": True})
        except Refusal as refusal:
            if not started:
                raise
            ending = refusal.event(path)
            current_record.get().status = refusal.status
        await send({"type": "http.response.body", "body": ending})


async def pad_under_overload(
    frames: AsyncGenerator[Frame, None], overloaded_s: Callable[[], float]
) -> AsyncGenerator[Frame, None]:
    """Frees the slot of a client that has stopped reading, when the model is refusing other requests.

    A client's kernel buffers about 128 KiB, so a queued or slow stream never notices that nobody reads it.
    Padding it once fills that buffer, and the socket then times out (`server.UNREAD_S`). A client that does
    read skips the padding. `overloaded_s` gives the time of the model's last 429.
    """
    began_s, may_pad = time.monotonic(), False
    async with contextlib.aclosing(frames):
        async for frame in frames:
            yield frame
            if frame.status:
                may_pad = dict(frame.headers).get(b"content-type", b"").startswith(b"text/event-stream")
            if not may_pad or frame.last:
                continue
            if overloaded_s() > began_s and time.monotonic() > began_s + PAD_AFTER_S:
                may_pad = False
                yield _PADDING
