"""Gives each request an id, counts it, and logs one line of JSON. Prompts and answers are never logged."""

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


class AccessRecord(msgspec.Struct):
    """One line of the log. Each stage of the request fills in what it knows."""

    id: str = ""
    time: str = ""
    route: str = ""
    model: str = ""
    key: str = ""
    status: int = CLIENT_LEFT
    """For a stream that ends with an error event, the status of that error."""
    seconds: float = 0.0
    replicas: list[str] = []
    """More than one after a failover."""


current_record = contextvars.ContextVar("record", default=AccessRecord())  # noqa: B039  The default is never read.
RequestCounts = Counter[tuple[str, str, int]]
"""By model, key and status."""


class AccessLog:
    def __init__(self, app: ASGIApp, counts: RequestCounts) -> None:
        self._app, self._counts = app, counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered, began = Headers(scope=scope).get("x-request-id", ""), time.monotonic()
        record = AccessRecord(offered if _USABLE_ID.fullmatch(offered) else uuid.uuid4().hex)
        current_record.set(record)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                others = (header for header in message["headers"] if header[0] != b"x-request-id")
                message = {**message, "headers": [*others, (b"x-request-id", record.id.encode())]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            is_read = scope["method"] in ("GET", "HEAD")  # Health probes and scrapes would flood the log.
            if not is_read or record.status in (401, 403):
                record.time = datetime.now(UTC).isoformat()
                record.seconds = round(time.monotonic() - began, 3)
                self._counts[record.model, record.key, record.status] += 1
                logger.info("%s", msgspec.json.encode(record).decode())
