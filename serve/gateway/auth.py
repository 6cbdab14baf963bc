"""Authentication: which API key sent a request, and whether it may use the route."""

import hmac
import re
from collections.abc import Collection, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from configs.schema.keys import RIGHTS, Key, Right, digest
from serve.gateway.access_log import current_record
from serve.protocol.endpoint import API_KEY_VARIABLE
from serve.protocol.errors import Refusal

HEALTH_ROUTES = ("/health", "/ping")
_FIXED_HOST = re.compile(r"(localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # The official clients would resend a request that kills replicas.
    503: {"retry-after": "5"},
}


def refusal_response(refusal: Refusal, path: str) -> Response:
    headers = _HEADERS.get(refusal.status, {}) | refusal.headers
    return Response(refusal.body(path), refusal.status, headers, "application/json")


class Keyring:
    def __init__(self, keys: Sequence[Key] = (), may_be_open: bool = True) -> None:
        self.keys = keys
        self._may_be_open = may_be_open

    def key_of(self, scope: Scope) -> Key | None:
        """The request's key, or None if it needs none. Raises 401 or 403."""
        if self._may_be_open and not self.keys:
            return None
        if not self.keys:
            raise Refusal(401, f"this fleet has no key yet; deploy it with {API_KEY_VARIABLE} or --keys")
        if not (key := self._matching_key(Headers(scope=scope))):
            raise Refusal(401, "send the API key as a bearer token or in x-api-key")
        current_record.get().key = key.name
        needed = _rights_for(scope["method"], scope["path"])
        if set(needed).isdisjoint(key.rights):
            raise Refusal(403, f"the key {key.name} lacks the right `{needed[0]}`")
        return key

    def _matching_key(self, headers: Headers) -> Key | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        secrets = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        offers = [digest(secret.encode("latin-1")) for secret in secrets if secret]
        matches = [key for offer in offers for key in self.keys if hmac.compare_digest(offer, key.sha256)]
        return matches[0] if matches else None


class RequireKey:
    def __init__(
        self, app: ASGIApp, keyring: Keyring, allowed_origins: Sequence[str], open_routes: Collection[str]
    ) -> None:
        self._app, self._keyring = app, keyring
        self._allowed_origins, self._open_routes = allowed_origins, open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._refuse_other_pages(Headers(scope=scope))
            key = None if scope["path"] in self._open_routes else self._keyring.key_of(scope)
        except Refusal as refusal:
            await refusal_response(refusal, scope["path"])(scope, receive, send)
        else:
            scope["tenant"] = digest(key.sha256.encode())[:16] if key else ""  # Without keys there is one.
            scope["key"] = key
            await self._app(scope, receive, send)

    def _refuse_other_pages(self, headers: Headers) -> None:
        """Browsers send `Origin`. CORS alone would only keep a page from reading the answer."""
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is None or not {origin, "*"}.isdisjoint(self._allowed_origins):
            return
        # Any site can point its own name at this address. Only a key then tells its pages from ours.
        if origin.partition("://")[2] != host or not (self._keyring.keys or _FIXED_HOST.fullmatch(host)):
            raise Refusal(
                403, "requests from this web page are refused; the fleet needs --allow-origin for it"
            )


def _rights_for(method: str, path: str) -> tuple[Right, ...]:
    """The key needs any one of these rights."""
    if path.startswith("/speculation"):
        return ("metrics", "steer") if method in ("GET", "HEAD") else ("steer",)
    if path == "/key":
        return RIGHTS
    if path == "/usage":
        return ("metrics", "generate")
    return ("metrics",) if path.startswith(("/metrics", "/logs")) else ("generate",)
