"""Detects a replica that has stopped without closing its connections, as when its node loses power."""

import asyncio
from collections.abc import AsyncIterator
from typing import Self

from serve.protocol.asgi import HEARTBEAT_S
from serve.protocol.errors import Stalled, Unreachable

MISSED_HEARTBEATS = 5


class HeartbeatTimeout:
    """Reads a replica's frames, and raises `Stalled` when it misses too many heartbeats.

    There is one timer per stream, since one per frame would slow every token. It counts ticks rather than
    elapsed time, so a pause of the gateway's own host does not look like a stalled replica.
    """

    def __init__(self, frames: AsyncIterator[bytes]) -> None:
        self._frames = frames
        self._missed = 0
        self._reader: asyncio.Task[object] | None = None

    def __enter__(self) -> Self:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    async def next_frame(self) -> bytes:
        reader = self._reader = asyncio.current_task()
        try:
            return await anext(self._frames)
        except StopAsyncIteration:
            raise Unreachable from None
        except asyncio.CancelledError:
            # `uncancel` returns 0 if `_tick` alone cancelled the read, and the client has not left too.
            if reader and self._missed >= MISSED_HEARTBEATS and not reader.uncancel():
                raise Stalled from None
            raise
        finally:
            self._reader, self._missed = None, 0

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._tick)
        if self._reader:  # Otherwise the stream is waiting for the client, not for the replica.
            self._missed += 1
            if self._missed == MISSED_HEARTBEATS:
                self._reader.cancel()
