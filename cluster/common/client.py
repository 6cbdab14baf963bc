"""Talking to a running fleet's endpoint."""

import ssl
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from http.client import HTTPException

import msgspec

from cluster.common.urls import https_note, parse_url, redirect_error
from configs.errors import UserError
from configs.schema.fleet import K
from serve.gateway import API_KEY_VARIABLE, environments_secret
from serve.protocol.reports import FleetReport

DEFAULT_PORT = 8000
TIMEOUT_S = 45


def base_url(url: str) -> str:
    """Accept an address as people paste it: without a scheme, or with an OpenAI client's `/v1`."""
    return parse_url("the endpoint", url).geturl().removesuffix("/v1")


def key_headers() -> dict[str, str]:
    key = environments_secret()
    if not key.isprintable():  # HTTP clients would quote it in their errors.
        raise UserError(f"{API_KEY_VARIABLE} must hold the key alone, on one line")
    return {"authorization": f"Bearer {key}"} if key else {}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None


@dataclass(frozen=True)
class FleetClient:
    url: str
    key: str = field(default="", repr=False)
    """In place of SPECFLEET_API_KEY."""
    is_own: bool = False
    """The endpoint is this process's own child, so its certificate need not name this host."""

    def report(self) -> FleetReport:
        return self._speculation("GET", None)

    def set_k(self, model: str | None, k: K) -> FleetReport:
        return self._speculation("PUT", msgspec.json.encode({"model": model, "k": k}))

    def is_healthy(self) -> bool:
        try:
            self._call("GET", "/health", None)
        except UserError:
            return False
        return True

    def _speculation(self, method: str, body: bytes | None) -> FleetReport:
        try:
            return msgspec.json.decode(self._call(method, "/speculation", body), type=FleetReport)
        except msgspec.DecodeError:
            raise UserError(f"{self.url} answers, but it is not a specfleet endpoint") from None

    def _call(self, method: str, path: str, body: bytes | None) -> bytes:
        headers = {"content-type": "application/json", **key_headers()}
        headers |= {"authorization": f"Bearer {self.key}"} if self.key else {}
        trust = urllib.request.HTTPSHandler(context=ssl._create_unverified_context() if self.is_own else None)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust, _NoRedirects)
        try:
            request = urllib.request.Request(base_url(self.url) + path, body, headers, method=method)
            with direct.open(request, timeout=TIMEOUT_S) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            if error.code < 400 and (location := error.headers.get("location")):
                raise redirect_error(self.url, location) from None
            raise UserError(refusal_message(self.url, error.code, error.read())) from None
        except (OSError, ValueError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            advice = https_note(self.url) or "start one, or pass --url"
            raise UserError(f"no fleet answers at {self.url} ({cause}); {advice}") from None


def refusal_message(url: str, status: int, body: bytes) -> str:
    if status == 401:
        return f"{url} wants its API key; set {API_KEY_VARIABLE}"
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return f"{url} answered HTTP {status}"
