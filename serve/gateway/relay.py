"""Passes a target's frames to the client, for as long as the client is there."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve.gateway.access_log import CLIENT_LEFT, current_visit
from serve.protocol.errors import Refusal
from serve.protocol.frames import Frame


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
            current_visit.get().status = CLIENT_LEFT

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
                        ending = frame.body  # Sending it ends this task, so let the handle finish first.
                    elif frame.body:
                        await send({"type": "http.response.body", "body": frame.body, "more_body": True})
        except Refusal as refusal:
            if not started:
                raise
            ending, current_visit.get().status = refusal.event(path), refusal.status
        await send({"type": "http.response.body", "body": ending})
