"""A client for a running fleet's own routes, such as `/speculation`."""

from dataclasses import dataclass, field
from datetime import date
from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from cluster.common.http import request
from cluster.common.urls import https_note
from configs.errors import UserError
from configs.schema.fleet import K
from serve.protocol.reports import FleetReport, LogPage, UsageReport

DEFAULT_PORT = 8000

T = TypeVar("T")


@dataclass(frozen=True)
class FleetClient:
    url: str
    is_own: bool = False
    """This process started the endpoint itself, so its certificate need not name this host."""
    key: str = field(default="", repr=False)
    """In place of the environment's API key."""

    def report(self) -> FleetReport:
        return self._decoded(FleetReport, "GET", "/speculation")

    def set_k(self, model: str | None, k: K) -> FleetReport:
        return self._decoded(
            FleetReport, "PUT", "/speculation", msgspec.json.encode({"model": model, "k": k})
        )

    def learn(self, model: str, action: str) -> None:
        self._call("POST", "/speculation/learning", msgspec.json.encode({"model": model, "action": action}))

    def usage(self, since: date | None, until: date | None) -> UsageReport:
        return self._decoded(UsageReport, "GET", f"/usage?since={since or ''}&until={until or ''}")

    def logs(self, **query: str | int) -> LogPage:
        return self._decoded(LogPage, "GET", f"/logs?{urlencode(query, errors='replace')}")

    def is_healthy(self) -> bool:
        try:
            self._call("GET", "/health", None)
        except UserError:
            return False
        return True

    def _decoded(self, kind: type[T], method: str, path: str, body: bytes | None = None) -> T:
        try:
            return msgspec.json.decode(self._call(method, path, body), type=kind)
        except msgspec.DecodeError:
            raise UserError(f"{self.url} answers, but it is not a specfleet endpoint") from None

    def _call(self, method: str, path: str, body: bytes | None) -> bytes:
        try:
            return request(method, self.url, path, body, verify_tls=not self.is_own, key=self.key)
        except ConnectionError as error:
            advice = https_note(self.url) or "start one, or pass --url"
            raise UserError(f"no fleet answers at {self.url} ({error}); {advice}") from None
