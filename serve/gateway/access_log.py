"""Gives each request an id, counts it, and logs one line of JSON. Nothing that a client wrote is kept."""

import contextvars
import logging
import re
import time
import uuid
from collections import Counter
from datetime import UTC, datetime

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("specfleet.requests")

CLIENT_LEFT = 499
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Visit(msgspec.Struct):
    id: str = ""
    time: str = ""
    route: str = ""
    model: str = ""
    key: str = ""
    status: int = CLIENT_LEFT
    """A stream that ends with an error event has that error's."""
    seconds: float = 0.0
    replicas: list[str] = []
    """More than one after a failover."""


current_visit = contextvars.ContextVar("visit", default=Visit())  # noqa: B039  The default is never read.
Counts = Counter[tuple[str, str, int]]
"""By model, key and status."""


class Journal:
    def __init__(self, app: ASGIApp, counts: Counts) -> None:
        self._app, self._counts = app, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered, began = Headers(scope=scope).get("x-request-id", ""), time.monotonic()
        visit = Visit(offered if _USABLE_ID.fullmatch(offered) else uuid.uuid4().hex)
        current_visit.set(visit)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                others = (header for header in message["headers"] if header[0] != b"x-request-id")
                message = {**message, "headers": [*others, (b"x-request-id", visit.id.encode())]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["method"] not in ("GET", "HEAD") or visit.status in (
                401,
                403,
            ):  # Not probes and scrapes.
                visit.time, visit.seconds = datetime.now(UTC).isoformat(), round(time.monotonic() - began, 3)
                self._counts[visit.model, visit.key, visit.status] += 1
                logger.info("%s", msgspec.json.encode(visit).decode())
