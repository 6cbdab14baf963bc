"""Gives each request an id, counts it, and logs one line of JSON. Prompts and answers are never logged."""

import contextvars
import logging
import re
import time
import uuid
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
from opentelemetry.trace import Tracer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.gateway.tracing import RequestTrace
from serve.protocol.frames import Usage
from serve.protocol.reports import LoggedRequest

logger = logging.getLogger("specfleet.requests")

CLIENT_LEFT = 499
RECENT_REQUESTS = 4096
USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass
class AccessRecord:
    """A request in progress. Each of its stages fills in what it knows."""

    id: str = ""
    route: str = ""
    model: str = ""
    key: str = ""
    status: int = CLIENT_LEFT
    replicas: list[str] = field(default_factory=list)
    is_throttled: bool = False
    """It got a 429 for its key's limits or priority, which says nothing about the fleet's health."""
    usage: Usage | None = None
    trace: RequestTrace | None = None
    _began_s: float = field(default_factory=time.monotonic)
    _admitted_s: float | None = None
    _queue_s: float | None = None
    _first_token_s: float | None = None

    def start_trace(self, tracer: Tracer | None, headers: Mapping[str, str]) -> None:
        self.trace = RequestTrace(tracer, self.route, headers) if tracer else None

    def admitted_by(self, replica: str) -> None:
        self.replicas.append(replica)
        self._admitted_s = self._elapsed_s()

    def count(self, usage: Usage) -> None:
        """Each report replaces the last, so a request that fails over counts once."""
        if self.usage is None:
            self._first_token_s, self._queue_s = self._elapsed_s(), (self._admitted_s or 0.0) + usage.queue_s
        self.usage = usage

    def ended(self) -> LoggedRequest:
        usage = self.usage or Usage()
        return LoggedRequest(
            id=self.id,
            time=datetime.now(UTC).isoformat(timespec="microseconds"),
            route=self.route,
            model=self.model,
            key=self.key,
            status=self.status,
            seconds=round(self._elapsed_s(), 3),
            replicas=self.replicas,
            queue_s=self._queue_s and round(self._queue_s, 3),
            first_token_s=self._first_token_s and round(self._first_token_s, 3),
            prompt_tokens=usage.prompt,
            cached_tokens=usage.cached,
            generated_tokens=usage.generated,
            accepted_tokens=usage.accepted,
        )

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_s


current_record = contextvars.ContextVar("record", default=AccessRecord())  # noqa: B039  The default is never read.


class AccessLog:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, int, bool]] = Counter()
        """By model, key, status, and whether it was throttled."""
        self.recent: deque[LoggedRequest] = deque(maxlen=RECENT_REQUESTS)
        self.total = 0

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def logged(scope: Scope, receive: Receive, send: Send) -> None:
            offered = Headers(scope=scope).get("x-request-id", "")
            record = AccessRecord(offered if USABLE_ID.fullmatch(offered) else uuid.uuid4().hex)
            current_record.set(record)

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    record.status = message["status"]
                    others = (header for header in message["headers"] if header[0] != b"x-request-id")
                    message = {**message, "headers": [*others, (b"x-request-id", record.id.encode())]}
                await send(message)

            try:
                await app(scope, receive, send_with_id)
            finally:
                is_read = scope["method"] in ("GET", "HEAD")  # Health probes and scrapes would flood the log.
                if not is_read or record.status in (401, 403):
                    self._write(record)

        return logged

    def _write(self, record: AccessRecord) -> None:
        line = record.ended()
        self.counts[line.model, line.key, line.status, record.is_throttled] += 1
        self.recent.append(line)
        self.total += 1
        logger.info("%s", msgspec.json.encode(line).decode())
        if record.trace:
            record.trace.end(line)
