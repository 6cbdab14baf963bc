"""A replica's answer to one call: whether it has room, then the response, or word of a lost engine."""

import contextlib
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from serve.protocol.admission import Door
from serve.protocol.exchange import EngineLost, Exchange
from serve.protocol.frames import Frame, decode_call, encode

if TYPE_CHECKING:
    from serve.engine.api.server import Engine


async def respond(engine: "Engine", door: Door, encoded_call: bytes) -> AsyncGenerator[bytes, None]:
    if engine.is_dead:
        yield encode(Frame(b"", lost="absent"))
        return
    call = decode_call(encoded_call)
    admission, begun = door.enter(call), False
    try:
        yield encode(Frame(b"", admission=admission))
        if admission.admitted:
            exchange, begun = Exchange(call, on_end=lambda: door.leave(call)), True
            async with contextlib.aclosing(exchange.frames(engine.app)) as frames:
                async for frame in frames:
                    yield encode(frame)
    except EngineLost:
        yield encode(Frame(b"", lost=await engine.loss()))
    finally:
        if admission.admitted and not begun:
            door.leave(call)
