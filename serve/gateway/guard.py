"""What a request must pass before it is routed: the API key and the size limit."""

import hmac
from typing import TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from serve.errors import Refusal

MAX_BODY_BYTES = 32 << 20

T = TypeVar("T")


def refusal_response(refusal: Refusal, path: str) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "5"}}.get(refusal.status)
    return Response(refusal.body(path), refusal.status, headers, "application/json")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._holds_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            refusal = Refusal(401, "send the API key as a bearer token or in x-api-key")
            await refusal_response(refusal, scope["path"])(scope, receive, send)

    def _holds_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(offer.encode("latin-1"), self._key) for offer in offers)


async def read_json(request: Request, shape: type[T]) -> tuple[bytes, T]:
    """The body's bytes, and the fields of it that `shape` names."""
    too_large = Refusal(413, f"the request body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > MAX_BODY_BYTES:
            raise too_large
    body = bytes(received).removeprefix(b"\xef\xbb\xbf")  # Windows tools write a byte order mark.
    try:
        return body, msgspec.json.decode(body, type=shape)
    except RecursionError:
        raise Refusal(400, "the request body is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"the request body is not valid: {error}") from None
