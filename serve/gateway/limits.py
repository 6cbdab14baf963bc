"""Reading a request's body, within the limits that `docs/endpoint.md` states."""

import asyncio
from typing import TypeVar

import msgspec
import numpy as np
from starlette.requests import Request

from serve.errors import Refusal

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 128
BODY_PAUSE_S = 30
BODY_TIMEOUT_S = 300

T = TypeVar("T")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


async def read_json(request: Request, shape: type[T]) -> tuple[bytes, T]:
    """The body's bytes, and the fields of it that `shape` names."""
    body = (await _received(request)).removeprefix(b"\xef\xbb\xbf")  # Windows tools write a byte order mark.
    if body.count(b"[") + body.count(b"{") > MAX_NESTING and nesting(body) > MAX_NESTING:
        raise Refusal(400, f"the request body is nested deeper than the limit of {MAX_NESTING}")
    try:
        if not body.isascii():
            body.decode()  # The parser checks only the fields that it keeps.
        return body, msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"the request body is not valid: {error}") from None


def nesting(json: bytes) -> int:
    structure = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(structure, np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0))


async def _received(request: Request) -> bytes:
    too_large = Refusal(413, f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    received, loop = bytearray(), asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_S
    try:
        async with asyncio.timeout(BODY_PAUSE_S) as patience:
            async for chunk in request.stream():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise too_large
                patience.reschedule(min(loop.time() + BODY_PAUSE_S, deadline))
    except TimeoutError:
        raise Refusal(408, "the request body came too slowly") from None
    return bytes(received)
