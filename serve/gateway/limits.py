"""Reading a request's body, within the limits that `docs/endpoint.md` states."""

import asyncio
from collections import Counter
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.protocol.admission import SMALL_BODY_BYTES
from serve.protocol.errors import Refusal

MAX_BODY_BYTES = 32 << 20
MAX_TENANT_BYTES = 1 << 30
MAX_NESTING = 128
MAX_CONTAINERS = 1 << 15
MAX_MEMBERS = 1 << 17
MAX_VALUES = 1 << 20
BODY_PAUSE_S = 30
BODY_TIMEOUT_S = 300

T = TypeVar("T")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SCAN_BYTES = 1 << 20


class Shape(NamedTuple):
    """Counts of JSON structure. They predict the cost of parsing and validation better than size does."""

    nesting: int
    containers: int
    members: int
    commas: int


class BodyBudget:
    """Bounds the bytes of the bodies that a gateway holds for each tenant, counting them as they arrive."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            tenant, size = scope["tenant"], 0

            async def receive_counted() -> Message:
                nonlocal size
                message = await receive()
                more = len(message.get("body", b""))
                size += more
                self._held[tenant] += more
                if more and size > SMALL_BODY_BYTES and self._held[tenant] > MAX_TENANT_BYTES:
                    limit = f"{MAX_TENANT_BYTES >> 20} MiB"
                    raise Refusal(429, f"this key's unanswered requests hold {limit}; try again shortly")
                return message

            try:
                await app(scope, receive_counted, send)
            finally:
                self._held[tenant] -= size

        return counted


async def read_json(request: Request, fields: type[T], any_type: bool = False) -> tuple[bytes, T]:
    """Returns the raw body, and the body decoded as `fields`."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not (any_type or media_type == "application/json"):
        raise Refusal(400, "send the header `content-type: application/json`")
    body = (await _read_body(request)).removeprefix(b"\xef\xbb\xbf")  # Windows tools write a byte order mark.
    return body, await parse_json(body, fields)


async def parse_json(body: bytes, fields: type[T]) -> T:
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    if len(body) > SMALL_BODY_BYTES or body.count(b"[") + body.count(b"{") > MAX_NESTING:
        _check(await shape_of(body))
    try:
        if not body.isascii():
            body.decode()  # The parser checks only the fields that it keeps.
        return msgspec.json.decode(body, type=fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(400, f"the request body is not valid: {error}") from None


async def shape_of(json: bytes) -> Shape:
    """Counts without parsing. It yields to the event loop after each part, so streams keep flowing."""
    nesting = containers = members = commas = depth = 0
    in_text, escape = False, b""
    for start in range(0, len(json), _SCAN_BYTES):
        part = (escape + json[start : start + _SCAN_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if part.endswith(b"\\") else b""
        marks = np.frombuffer(part.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        is_in_string = np.logical_xor.accumulate(is_quote) ^ in_text
        marks = marks[~(is_in_string | is_quote)]
        in_text ^= bool(is_quote.sum() % 2)
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        steps = opens.astype(np.int8) - closes
        nesting = max(nesting, depth + int(np.cumsum(steps, dtype=np.int32).max(initial=0)))
        depth += int(steps.sum())
        containers += int(opens.sum())
        members += int((marks == ord(":")).sum())
        commas += int((marks == ord(",")).sum())
        await asyncio.sleep(0)
    return Shape(nesting, containers, members, commas)


def _check(shape: Shape) -> None:
    if shape.nesting > MAX_NESTING:
        raise Refusal(400, f"the request body is nested deeper than the limit of {MAX_NESTING}")
    for count, limit, things in (
        (shape.containers, MAX_CONTAINERS, "objects and arrays"),
        (shape.members, MAX_MEMBERS, "fields"),
        (shape.commas + 1, MAX_VALUES, "values"),
    ):
        if count > limit:
            raise Refusal(400, f"the request body has {count:,} {things}, above the limit of {limit:,}")


def _too_large() -> Refusal:
    return Refusal(413, f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")


async def _read_body(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large()
    received, loop = bytearray(), asyncio.get_running_loop()
    deadline = loop.time() + BODY_TIMEOUT_S
    try:
        async with asyncio.timeout(BODY_PAUSE_S) as timeout:
            async for chunk in request.stream():
                received += chunk
                if len(received) > MAX_BODY_BYTES:
                    raise _too_large()
                timeout.reschedule(min(loop.time() + BODY_PAUSE_S, deadline))
    except TimeoutError:
        raise Refusal(408, "the request body came too slowly") from None
    return bytes(received)
