"""Finds out which clients have stopped reading, when their places are needed.

A client's kernel takes some 128 KiB on its behalf, so a queued or slow stream would never notice. Once that
buffer is full, the connection's own timeout (`server.UNREAD_S`) applies. A client that reads skips comments.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, Callable

from serve.protocol.frames import Frame

AFTER_S = 4.0  # Just under a heartbeat. Most streams have ended by then.
PADDING = Frame((b":" + b" " * 4093 + b"\n\n") * 64)


async def padded(
    frames: AsyncGenerator[Frame, None], overloaded_s: Callable[[], float]
) -> AsyncGenerator[Frame, None]:
    """Pads a stream of events once, if the model has turned a request away since it began."""
    began_s, may_pad = time.monotonic(), False
    async with contextlib.aclosing(frames):
        async for frame in frames:
            yield frame
            if frame.status:
                may_pad = dict(frame.headers).get(b"content-type", b"").startswith(b"text/event-stream")
            if may_pad and not frame.last and overloaded_s() > began_s < time.monotonic() - AFTER_S:
                may_pad = False
                yield PADDING
