"""Creating, retrieving, cancelling and deleting responses. Each is known only to the key that made it."""

import contextlib
from collections.abc import AsyncGenerator

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from configs.schema.fleet import is_true
from serve.gateway.access_log import current_record
from serve.gateway.forwarding import Forwarder
from serve.gateway.gateways import Gateways
from serve.gateway.limits import parse_json, read_json
from serve.gateway.relay import Relay, json_response
from serve.gateway.request_fields import RequestFields
from serve.gateway.responses.background import Background, BackgroundRun
from serve.gateway.responses.cache import KEPT_S, Stored
from serve.gateway.responses.store import ResponseStore
from serve.gateway.responses.turn import StateFields, Turn, summary_of
from serve.protocol.errors import Refusal
from serve.protocol.frames import Frame, Headers

PATH = "/v1/responses"
_AS_JSON, _AS_EVENTS = (b"content-type", b"application/json"), (b"content-type", b"text/event-stream")


class ResponseRoutes:
    def __init__(self, forwarder: Forwarder, gateways: Gateways) -> None:
        self._forwarder, self.store = forwarder, ResponseStore(gateways)
        self._background = Background(gateways, self.store)

    def routes(self) -> list[Route]:
        return [
            Route(PATH, self._create, methods=["POST"]),
            Route(PATH + "/{name}", self._retrieve),
            Route(PATH + "/{name}", self._delete, methods=["DELETE"]),
            Route(PATH + "/{name}/cancel", self._cancel, methods=["POST"]),
        ]

    async def _create(self, request: Request) -> Response:
        current_record.get().route, tenant = PATH, request.scope["tenant"]
        body, asked = await read_json(request, StateFields)
        if asked.background and not asked.store:
            raise Refusal(400, "`background` needs `store`", "background")
        previous = None
        if asked.previous_response_id is not None:
            previous = await self._find(tenant, asked.previous_response_id, "previous_response_id")
            if previous.runner:
                raise Refusal(400, "that response is still in progress", "previous_response_id")
        turn = Turn(body, asked, previous)
        frames = self._forwarder.frames(request, PATH, turn.body, await parse_json(turn.body, RequestFields))
        if asked.background:
            run = BackgroundRun(turn, frames)
            return _OutlivingRelay(self._in_background(tenant, run, bool(asked.stream)), run)
        if not (asked.store or previous):
            return Relay(frames)
        return Relay(self._read_through(turn, frames, tenant if asked.store else None))

    async def _read_through(
        self, turn: Turn, frames: AsyncGenerator[Frame, None], tenant: str | None
    ) -> AsyncGenerator[Frame, None]:
        """Stores the response for `tenant` before the client has its end."""
        async with contextlib.aclosing(frames):
            first = await anext(frames)
            if _is_json(first):
                first = await _whole(first, frames)
            frame: Frame | None = first
            while frame:
                was_finished = turn.is_finished
                if first.status == 200:
                    read = (
                        turn.read_answer(frame.body)
                        if _is_json(first)
                        else b"".join(turn.read_events(frame.body))
                    )
                    frame = replace(frame, body=read)
                if tenant is not None and turn.is_finished and not was_finished:
                    await self.store.put(tenant, *turn.stored())
                yield frame
                frame = await anext(frames, None)

    async def _in_background(
        self, tenant: str, run: BackgroundRun, is_streamed: bool
    ) -> AsyncGenerator[Frame, None]:
        """The client's response. A request that is refused gets its status, as in the foreground."""
        try:
            first = await anext(run.frames)
            if _is_json(first):
                yield await _whole(first, run.frames)
                return
            run.read(first)
            while not run.turn.response:
                if not (frame := await anext(run.frames, None)):
                    raise Refusal(500, "the engine failed while answering")
                run.read(frame)
            response = run.turn.response
            name, runner = await self._background.start(tenant, run)
        finally:
            if not run.reading:
                await run.frames.aclose()
        limits = [header for header in first.headers if header[0].startswith(b"x-ratelimit-")]
        if is_streamed:
            async for frame in self._stream(tenant, name, runner, 0, limits):
                yield frame
        else:
            yield Frame(response, last=True, status=200, headers=[_AS_JSON, *limits])

    async def _stream(
        self, tenant: str, name: str, runner: str | None, sent: int, headers: Headers
    ) -> AsyncGenerator[Frame, None]:
        yield Frame(b"", status=200, headers=[_AS_EVENTS, *headers])
        async for events in self._background.events(tenant, name, runner, sent):
            yield Frame(events)
        yield Frame(b"", last=True)

    async def _retrieve(self, request: Request) -> Response:
        tenant, name, query = request.scope["tenant"], request.path_params["name"], request.query_params
        stored = await self._find(tenant, name)
        if not is_true(query.get("stream")):
            return Response(stored.response, media_type="application/json")
        if stored.events is None:
            raise Refusal(
                400, "only a response that was made with `background` can be streamed again", "stream"
            )
        after = query.get("starting_after")
        if after is not None and not (after.isdecimal() and len(after) < 10):
            raise Refusal(400, "`starting_after` must be an event's `sequence_number`", "starting_after")
        await request.body()  # `Relay` takes the next message for a disconnect.
        return Relay(self._stream(tenant, name, stored.runner, int(after or -1) + 1, []))

    async def _cancel(self, request: Request) -> Response:
        tenant, name = request.scope["tenant"], request.path_params["name"]
        current_record.get().route = PATH + "/ID/cancel"
        stored = await self._find(tenant, name)
        if stored.runner:
            await self._background.cancel(tenant, name, stored.runner)
            stored = await self._find(tenant, name)
        elif (status := summary_of(stored.response).status) != "cancelled":
            raise Refusal(
                400, f"only a response that runs in the background can be cancelled; this one is {status}"
            )
        return Response(stored.response, media_type="application/json")

    async def _delete(self, request: Request) -> Response:
        tenant, name = request.scope["tenant"], request.path_params["name"]
        current_record.get().route = PATH + "/ID"
        if runner := (await self._find(tenant, name)).runner:
            await self._background.cancel(tenant, name, runner)
        await self.store.delete(tenant, name)
        return json_response({"id": name, "object": "response.deleted", "deleted": True})

    async def _find(self, tenant: str, name: str, param: str = "response_id") -> Stored:
        if stored := await self._background.current(tenant, name):
            return stored
        kept = f"a response is kept for at most {KEPT_S // 3600} hours, for the key that made it"
        raise Refusal(404, f"Response with id '{name:.200}' not found; {kept}", param)


class _OutlivingRelay(Relay):
    """Its request ends with the background work, so that is what the log and a draining gateway wait for."""

    def __init__(self, frames: AsyncGenerator[Frame, None], run: BackgroundRun) -> None:
        super().__init__(frames)
        self._run = run

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(scope, receive, send)
        if (storing := self._run.storing) and not storing.done():
            current_record.get().status = 200  # Its client may leave.
            await storing


def _is_json(first: Frame) -> bool:
    return not dict(first.headers).get(b"content-type", b"").startswith(_AS_EVENTS[1])


async def _whole(first: Frame, rest: AsyncGenerator[Frame, None]) -> Frame:
    """An answer that is not streamed, as one frame whose length may still change."""
    body = b"".join([first.body, *[frame.body async for frame in rest]])
    headers = [header for header in first.headers if header[0] != b"content-length"]
    return replace(first, body=body, headers=headers, last=True)
