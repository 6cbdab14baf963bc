"""Responses that go on without their client. Each is a stream that its gateway reads, so it fails over."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import NamedTuple

from serve.gateway.access_log import CLIENT_LEFT, current_record
from serve.gateway.gateways import TIMEOUT_S, Gateways
from serve.gateway.responses.cache import Stored
from serve.gateway.responses.store import ResponseStore
from serve.gateway.responses.turn import Turn, with_fields
from serve.protocol.errors import Refusal, Unreachable
from serve.protocol.frames import Frame

POLL_S = TIMEOUT_S / 2


class Progress(NamedTuple):
    events: list[bytes]
    is_finished: bool


class BackgroundRun:
    def __init__(self, turn: Turn, frames: AsyncGenerator[Frame, None]) -> None:
        self.turn, self.frames = turn, frames
        self.events: list[bytes] = []
        self.reading: asyncio.Task[None] | None = None
        self.storing: asyncio.Task[None] | None = None
        self.has_news, self.is_stored = asyncio.Event(), asyncio.Event()

    def read(self, frame: Frame) -> None:
        self.events += [event for event in self.turn.read_events(frame.body) if not event.startswith(b":")]
        self.announce()

    def announce(self) -> None:
        self.has_news.set()
        self.has_news.clear()


class Background:
    def __init__(self, gateways: Gateways, store: ResponseStore) -> None:
        self._gateways, self._store = gateways, store
        self._running: dict[tuple[str, str], BackgroundRun] = {}
        gateways.offer(self._progress_here, self._cancel_here)

    async def start(self, tenant: str, run: BackgroundRun) -> tuple[str, str]:
        """`run` has read its first event. Returns its id and its runner, once any gateway can find it."""
        name, stored = run.turn.stored()
        await self._store.put(tenant, name, stored._replace(events=(), runner=self._gateways.own))
        self._running[tenant, name] = run
        run.reading = asyncio.create_task(_read_to_end(run))
        run.storing = asyncio.create_task(self._store_at_end(tenant, name, run, run.reading))
        return name, self._gateways.own

    async def current(self, tenant: str, name: str) -> Stored | None:
        """The stored response. One whose gateway has died has failed."""
        stored = await self._store.get(tenant, name)
        if stored and stored.runner and not await self._progress(stored.runner, tenant, name, None):
            stored = await self._store.get(tenant, name)  # It may have ended just now.
            if stored and stored.runner:
                return stored._replace(response=_failed(stored.response, "its gateway was lost"), runner=None)
        return stored

    async def cancel(self, tenant: str, name: str, runner: str) -> None:
        with contextlib.suppress(Unreachable):
            await self._gateways.call(runner, self._cancel_here, tenant, name, timeout_s=4 * TIMEOUT_S)

    async def events(
        self, tenant: str, name: str, runner: str | None, sent: int
    ) -> AsyncGenerator[bytes, None]:
        """The stream from event number `sent` on, as far as it has got and then as it goes."""
        while runner and (progress := await self._progress(runner, tenant, name, sent)):
            sent += len(progress.events)
            yield b"".join(progress.events)
            if progress.is_finished:
                return
        stored = await self._store.get(tenant, name)
        if not stored or stored.runner:
            raise Refusal(503, "the response's gateway was lost")
        yield b"".join((stored.events or ())[sent:])

    async def _store_at_end(
        self, tenant: str, name: str, run: BackgroundRun, reading: asyncio.Task[None]
    ) -> None:
        turn, record = run.turn, current_record.get()
        try:
            await asyncio.wait([reading])
            await run.frames.aclose()  # It is still open if it was cancelled before it began.
            error = None if reading.cancelled() else reading.exception()
            if reading.cancelled() and not turn.is_finished:
                turn.response, record.status = (
                    with_fields(turn.response, {"status": "cancelled"}),
                    CLIENT_LEFT,
                )
            elif not turn.is_finished:
                refusal = (
                    error if isinstance(error, Refusal) else Refusal(500, "the engine failed while answering")
                )
                turn.response, record.status = _failed(turn.response, refusal.message), refusal.status
                run.events.append(refusal.event(record.route))
            await self._store.put(tenant, name, turn.stored()[1]._replace(events=tuple(run.events)))
        finally:
            self._running.pop((tenant, name), None)
            run.is_stored.set()
            run.announce()

    async def _progress(self, runner: str, tenant: str, name: str, sent: int | None) -> Progress | None:
        try:
            return await self._gateways.call(runner, self._progress_here, tenant, name, sent)
        except Unreachable:
            return None

    async def _progress_here(self, tenant: str, name: str, sent: int | None) -> Progress | None:
        """None if it does not run here. Without `sent`, it does not wait for events."""
        if not (run := self._running.get((tenant, name))):
            return None
        if sent is None:
            return Progress([], False)
        with contextlib.suppress(TimeoutError):
            if len(run.events) <= sent:
                await asyncio.wait_for(run.has_news.wait(), POLL_S)
            if run.turn.is_finished:  # A client that has the last event may send a follow-up at once.
                await asyncio.wait_for(run.is_stored.wait(), POLL_S / 2)
        return Progress(run.events[sent:], run.is_stored.is_set())

    async def _cancel_here(self, tenant: str, name: str) -> None:
        if (run := self._running.get((tenant, name))) and run.reading:
            run.reading.cancel()
            await run.is_stored.wait()


async def _read_to_end(run: BackgroundRun) -> None:
    async for frame in run.frames:
        run.read(frame)


def _failed(response: bytes, cause: str) -> bytes:
    return with_fields(response, {"status": "failed", "error": {"code": "server_error", "message": cause}})
