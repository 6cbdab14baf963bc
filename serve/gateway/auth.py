"""Authentication: which API key sent a request, and whether it may use the route."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from configs.schema.keys import Key, Right, digest
from serve.gateway.access_log import current_record
from serve.protocol.endpoint import API_KEY_VARIABLE
from serve.protocol.errors import Refusal

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # The official clients would resend a request that kills replicas.
    503: {"retry-after": "5"},
}


def refusal_response(refusal: Refusal, path: str) -> Response:
    return Response(refusal.body(path), refusal.status, _HEADERS.get(refusal.status), "application/json")


class Keyring:
    def __init__(self, keys: Sequence[Key] = (), may_be_open: bool = True) -> None:
        self.keys = keys
        self._may_be_open = may_be_open

    def tenant(self, scope: Scope) -> str:
        """The id of the request's tenant. Raises 401 or 403. Without keys, there is one tenant."""
        if scope["path"] == "/health" or (self._may_be_open and not self.keys):
            return ""
        if not self.keys:
            raise Refusal(401, f"this fleet has no key yet; deploy it with {API_KEY_VARIABLE} or --keys")
        if not (key := self._matching_key(Headers(scope=scope))):
            raise Refusal(401, "send the API key as a bearer token or in x-api-key")
        current_record.get().key = key.name
        needed = _rights_for(scope["method"], scope["path"])
        if set(needed).isdisjoint(key.rights):
            raise Refusal(403, f"the key {key.name} lacks the right `{needed[0]}`")
        return digest(key.sha256.encode())[:16]

    def _matching_key(self, headers: Headers) -> Key | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        secrets = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        offers = [digest(secret.encode("latin-1")) for secret in secrets if secret]
        matches = [key for offer in offers for key in self.keys if hmac.compare_digest(offer, key.sha256)]
        return matches[0] if matches else None


class RequireKey:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app, self._keyring = app, keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            _refuse_web_pages(Headers(scope=scope))
            scope["tenant"] = self._keyring.tenant(scope)
        except Refusal as refusal:
            await refusal_response(refusal, scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _refuse_web_pages(headers: Headers) -> None:
    """Browsers send `Origin`. The gateway serves no pages, so such a request is always cross-site."""
    if "origin" in headers:
        raise Refusal(403, "requests from web pages are refused; send this one without an Origin header")


def _rights_for(method: str, path: str) -> tuple[Right, ...]:
    """The key needs any one of these rights."""
    if path.startswith("/speculation"):
        return ("metrics", "steer") if method in ("GET", "HEAD") else ("steer",)
    return ("metrics",) if path.startswith("/metrics") else ("generate",)
