"""How a command calls an OpenAI-compatible endpoint, and the rules that keep its key safe.

A request goes only to the server that was named: it follows no redirect and uses no proxy. A bare address on
another host means HTTPS (`urls.py`). `bench.traffic.session` applies the same rules to generated load.
"""

import ssl
import urllib.error
import urllib.request
from http.client import HTTPException

import msgspec

from cluster.common.urls import base_url
from configs.errors import UserError
from serve.protocol.endpoint import API_KEY_VARIABLE, api_key_from_env

TIMEOUT_S = 45


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None


def request(
    method: str, url: str, path: str, body: bytes | None = None, verify_tls: bool = True, key: str = ""
) -> bytes:
    """Return the response's body.

    Raises `ConnectionError` if nothing answers, so that the caller can say what it expected to find, and
    `UserError` if the server redirects or refuses.
    """
    headers = {"content-type": "application/json", **key_headers()}
    if key:
        headers["authorization"] = f"Bearer {key}"
    tls = urllib.request.HTTPSHandler(context=None if verify_tls else ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls, _NoRedirects)
    try:
        prepared = urllib.request.Request(base_url(url) + path, body, headers, method=method)
        with opener.open(prepared, timeout=TIMEOUT_S) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        if error.code < 400 and (location := error.headers.get("location")):
            raise redirect_error(url, location) from None
        raise UserError(refusal_message(url, error.code, error.read())) from None
    except (OSError, ValueError, HTTPException) as error:
        raise ConnectionError(str(getattr(error, "reason", error))) from None


def key_headers() -> dict[str, str]:
    """The header that carries the environment's API key, if there is one."""
    key = api_key_from_env()
    if not key.isprintable():  # HTTP clients would quote it in their errors.
        raise UserError(f"{API_KEY_VARIABLE} must hold the key alone, on one line")
    return {"authorization": f"Bearer {key}"} if key else {}


def redirect_error(url: str, location: str) -> UserError:
    """Following a redirect would send the key or the prompt to a server that the user did not name."""
    return UserError(f"{url} redirects to {location.partition('?')[0]!r:.200}; give the server's own URL")


def refusal_message(url: str, status: int, body: bytes) -> str:
    if status == 401:
        return f"{url} wants its API key; set {API_KEY_VARIABLE}"
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return f"{url} answered HTTP {status}"
