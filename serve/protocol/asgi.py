"""Runs one request through an in-process ASGI application (vLLM's server), and returns frames."""

import asyncio
import contextlib
import contextvars
import logging
import sys
import traceback
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable

from starlette.types import ASGIApp, Message, Scope

from serve.protocol.errors import Refusal
from serve.protocol.frames import (
    Admission,
    Call,
    Capacity,
    Frame,
    Headers,
    Tokens,
    Usage,
    decode_call,
    encode,
)
from serve.protocol.transcript import ReplayFilter, ReplayMismatch, unpack_transcript
from serve.protocol.usage import as_told, usage_of

logger = logging.getLogger(__name__)

HEARTBEAT_S = 5.0

current_request: contextvars.ContextVar["AsgiRequest"] = contextvars.ContextVar("request")
_running: set[asyncio.Task[None]] = set()  # The event loop holds tasks only weakly.


async def run_unqueued(app: ASGIApp, call: bytes) -> AsyncGenerator[bytes, None]:
    """For a simulated replica, which admits every call. Closing it early disconnects the client."""
    yield encode(Frame(b"", admission=Admission(True, 0, Capacity(sys.maxsize, sys.maxsize))))
    async with contextlib.aclosing(AsgiRequest(decode_call(call)).frames(app)) as frames:
        async for frame in frames:
            yield encode(frame)


def log_failure(error: BaseException) -> None:
    """Logs the traceback without the error's message, which may quote the prompt."""
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s failed with %s at\n%s", current_request.get().call.path, type(error).__name__, place)


class EngineLost(Exception):
    """The engine died before the request had finished."""


class AsgiRequest:
    """One request in the application. All that was written since the last frame goes into the next.

    vLLM opens a stream with status 200 before its engine has looked at the request. So nothing is sent
    until the engine has admitted the request, and a rejected request still gets its own status.
    """

    def __init__(self, call: Call, on_end: Callable[[], None] = lambda: None) -> None:
        """`on_end` is called when the application returns, even if the client has not read it all."""
        self.call, self._on_end = call, on_end
        self._has_read_body = False
        self.is_admitted = False
        self.prepared = asyncio.Event()
        """Set when its prompts have been tokenised."""
        self.is_streaming = self._has_sent_status = False
        self._refusal: Refusal | None = None
        self._status: int | None = None
        self._headers: Headers = []
        self._chunks: list[bytes] = []
        self._tokens: list[Tokens] = []
        self._finished = False
        self._written = asyncio.Event()
        self.client_left = asyncio.Event()
        self._lost = self._heartbeat_is_due = False
        earlier = unpack_transcript(call.transcript)
        self._replay_filter = ReplayFilter(b"".join(frame.body for frame in earlier)) if earlier else None
        self.earlier_tokens: dict[int, list[Tokens]] = defaultdict(list)
        """By prompt: what a lost replica had generated for this request."""
        for frame in earlier:
            for tokens in frame.tokens:
                self.earlier_tokens[tokens.prompt].append(tokens)
        self._usage = usage_of(earlier)

    def when_ended(self, callback: Callable[[], None]) -> None:
        self._task.add_done_callback(lambda _: callback())

    def admit(self) -> None:
        """The engine has accepted the request, so the response may begin."""
        self.is_admitted = True
        self._written.set()

    def generating(self) -> Usage:
        """The engine has made an output. Returns the usage to add it to."""
        if self._usage is None:
            self._usage = Usage()
            if not self.is_streaming:
                self._heartbeat_is_due = True
                self._written.set()
        return self._usage

    def fail(self, refusal: Refusal) -> None:
        """End the answer with this status or, if it is too late for that, with an error event."""
        if self._finished:
            return
        if self._has_sent_status:
            self._chunks.append(refusal.event(self.call.path))
        else:
            self._refusal = self._refusal or refusal
        self._finished = True
        self._written.set()

    def lose(self) -> None:
        """The engine has died. `frames` raises `EngineLost`, and the gateway fails over."""
        if not self._finished:
            self._lost = self._finished = True
            self._written.set()

    def record(self, tokens: Tokens) -> None:
        if self.is_streaming:  # A response that is not streamed restarts after a failover.
            self._tokens.append(tokens)

    async def frames(self, app: ASGIApp) -> AsyncGenerator[Frame, None]:
        context = contextvars.copy_context()
        context.run(current_request.set, self)
        task = self._task = asyncio.create_task(self._run(app), context=context)
        _running.add(task)
        task.add_done_callback(_running.discard)
        self.when_ended(self._on_end)
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._on_heartbeat)
        try:
            while not self._finished:
                await self._written.wait()
                self._written.clear()
                if not self._finished and self.is_admitted and (self._status or self._chunks):
                    yield self._take_frame()
                elif self._heartbeat_is_due:
                    self._heartbeat_is_due = False
                    yield Frame(b"", usage=self._usage)
            if self._lost:
                raise EngineLost
            yield self._take_frame()
        finally:
            self._heartbeat.cancel()
            # Not `task.cancel()`: vLLM runs its handler in a further task, which only a disconnect stops.
            self.client_left.set()

    def _on_heartbeat(self) -> None:
        self._heartbeat = asyncio.get_running_loop().call_later(HEARTBEAT_S, self._on_heartbeat)
        self._heartbeat_is_due = True
        self._written.set()

    def _take_frame(self) -> Frame:
        if self._refusal:
            body = self._refusal.body(self.call.path)
            return Frame(body, [], True, self._refusal.status, [(b"content-type", b"application/json")])
        body, usage = b"".join(self._chunks), self._usage
        if usage and self._finished and body.startswith(b"{"):
            usage = as_told(body, usage)
        frame = Frame(body, self._tokens, self._finished, self._status, self._headers, usage=usage)
        self._chunks, self._tokens, self._status, self._headers = [], [], None, []
        self._has_sent_status = True
        return frame

    async def _run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope(), self._receive, self._send)
        except Exception as error:
            log_failure(error)
            self.fail(Refusal(500, "the engine failed while answering"))
        finally:
            self._finished = True
            self._written.set()

    def _scope(self) -> Scope:
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},  # From 2.4, Starlette ignores disconnects.
            "http_version": "1.1",
            "scheme": "http",
            "method": self.call.method,
            "path": self.call.path,
            "raw_path": self.call.path.encode(),
            "root_path": "",
            "query_string": b"",
            "headers": self.call.headers,
        }

    async def _receive(self) -> Message:
        if not self._has_read_body:
            self._has_read_body = True
            return {"type": "http.request", "body": self.call.body}
        await self.client_left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Message) -> None:
        if self._finished:
            return
        if message["type"] == "http.response.start":
            self._status, self._headers = message["status"], list(message["headers"])
            self.is_streaming = True
            if self._status != 200:
                self._replay_filter = None
        else:
            body = message.get("body", b"")
            try:
                if self._replay_filter:
                    body = self._replay_filter.unsent(body)
                if body:
                    self._chunks.append(body)
            except ReplayMismatch:
                cause = "the stream's replica was lost, and another cannot repeat its beginning"
                self.fail(Refusal(503, cause))
            if not message.get("more_body", False):
                self._finished = True
        self._written.set()
