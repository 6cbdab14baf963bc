"""A request's way to its model: within its key's limits, and with its tokens counted."""

import contextlib
from collections.abc import AsyncGenerator

from msgspec.structs import replace
from starlette.requests import Request

from configs.schema.keys import Key
from serve.gateway.access_log import current_record
from serve.gateway.directory import ModelDirectory, Served
from serve.gateway.request_fields import GENERATING_ROUTES, PROMPT_FIELDS, RequestFields
from serve.gateway.teams.accounts import Accounts
from serve.gateway.teams.limiter import Limiter
from serve.protocol.errors import Refusal
from serve.protocol.frames import Call, Frame, Headers, Usage

_WITHHELD_HEADERS = (
    b"authorization",
    b"x-api-key",
    b"x-request-id",
    b"content-type",
    b"content-length",
    b"transfer-encoding",
)


class Forwarder:
    def __init__(self, directory: ModelDirectory, limiter: Limiter, accounts: Accounts) -> None:
        self._directory, self._limiter, self._accounts = directory, limiter, accounts

    def frames(
        self, request: Request, path: str, body: bytes, fields: RequestFields
    ) -> AsyncGenerator[Frame, None]:
        """The response of the model that `fields` names. Raises `Refusal` now, or from the generator."""
        key: Key | None = request.scope["key"]
        served, record = self._directory.find(key, fields.model), current_record.get()
        record.model = served.name
        fields.check_limits()
        tenant, is_batch = request.scope["tenant"], bool(key and key.priority == "batch")
        call = Call("POST", path, _headers(request, fields), body, tenant=tenant, is_batch=is_batch)
        if not key or key.learn:
            call = replace(call, may_learn=True)
        if path in PROMPT_FIELDS:
            call = replace(call, sequences=fields.count_sequences(path, len(body)))
        if path in GENERATING_ROUTES:  # An adapter has a prefix cache of its own.
            call = replace(call, prefix=fields.prefix(f"{tenant} {served.name}"))
        record.start_trace(served.handle.tracer, request.headers)
        return self._metered(served, call, key, fields.estimate_tokens(len(body), call.sequences))

    async def _metered(
        self, served: Served, call: Call, key: Key | None, estimate: int
    ) -> AsyncGenerator[Frame, None]:
        record, status, has_failed = current_record.get(), 200, False

        def billed() -> Usage | None:
            """A request that fails is free. One whose client leaves counts as far as it got."""
            return record.usage if status == 200 and not has_failed else None

        def tokens() -> int:
            return usage.prompt + usage.generated if (usage := billed()) else 0

        async with self._limiter.admit(key, estimate, tokens) as limit_headers:
            try:
                async with contextlib.aclosing(served.handle.request(call)) as frames:
                    async for frame in frames:
                        if frame.status:
                            status, more = (
                                frame.status,
                                ((n.encode(), v.encode()) for n, v in limit_headers.items()),
                            )
                            frame = replace(frame, headers=[*frame.headers, *more])
                        yield frame
            except Refusal as refusal:
                has_failed, refusal.headers = True, limit_headers | refusal.headers
                raise
            finally:
                if usage := billed():
                    await self._accounts.record(record.key, served.name, usage)


def _headers(request: Request, fields: RequestFields) -> Headers:
    """vLLM makes an answer's id from `x-request-id`, so that id also finds the request in the log."""
    headers = [header for header in request.headers.raw if header[0] not in _WITHHELD_HEADERS]
    headers.append((b"content-type", b"application/json"))
    own = current_record.get().id
    if not fields.request_id or request.headers.get("x-request-id") == own:
        headers.append((b"x-request-id", own.encode()))
    return headers
