"""The request's fields that vLLM ignores: `prediction`, who its user is, and whether it may be stored."""

import contextvars
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Raw
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from autoscale.lookup.prediction import Prediction
from serve.engine.api.preparation import off_the_loop_if_large
from serve.protocol.asgi import current_request
from serve.protocol.errors import Refusal

PREDICTING_ROUTES = ("/v1/chat/completions", "/v1/completions")
_NOTHING = Raw(b"")


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Predicted(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_Part]


class _Fields(msgspec.Struct):
    prediction: _Predicted | None = None
    user: Raw = _NOTHING
    safety_identifier: Raw = _NOTHING
    metadata: Any = None
    store: Any = None


@dataclass
class Extras:
    prediction: list[int] = field(default_factory=list)
    user: str = ""
    may_learn: bool = False
    _followers: dict[tuple[int, int], Prediction] = field(default_factory=dict)

    def follow(self, prompt: int, choice: int, tokens: list[int]) -> None:
        """Counted here, so that `usage` is the same at every K, and after a failover."""
        if (prompt, choice) not in self._followers:
            self._followers[prompt, choice] = Prediction(self.prediction)
        for token in tokens:
            self._followers[prompt, choice].read(token)

    def with_usage(self, answer: bytes) -> bytes:
        """Adds the prediction's counts to a whole answer, or to a stream's chunk of usage."""
        fields = msgspec.json.decode(answer, type=dict[str, Raw])
        if usage := msgspec.json.decode(fields.get("usage", b"null")):
            accepted = sum(each.accepted for each in self._followers.values())
            usage["completion_tokens_details"] = (usage.get("completion_tokens_details") or {}) | {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": len(self.prediction) * len(self._followers) - accepted,
            }
        return msgspec.json.encode({**fields, "usage": usage})


current_extras = contextvars.ContextVar("extras", default=Extras())  # noqa: B039  The default is not changed.


class ReadExtraFields:
    def __init__(self, app: ASGIApp, tokenize: Callable[[str], list[int]], context: int) -> None:
        self._app, self._tokenize, self._context = app, tokenize, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asgi_request = current_request.get()
        call = asgi_request.call
        try:
            extras = await off_the_loop_if_large(lambda: self._read(call.path, call.body or b"{}"))
        except (msgspec.DecodeError, VLLMValidationError) as error:
            asgi_request.fail(Refusal(400, f"`prediction` is not valid: {error}", "prediction"))
            return
        extras.may_learn &= call.may_learn
        current_extras.set(extras)

        async def send_with_usage(message: Message) -> None:
            body = message.get("body", b"")
            if "headers" in message:
                message["headers"] = [each for each in message["headers"] if each[0] != b"content-length"]
            elif body.startswith(b'{"id"'):
                message["body"] = extras.with_usage(body)
            elif body.startswith(b'data: {"id"') and b'"choices":[]' in body:
                message["body"] = b"data: %s\n\n" % extras.with_usage(body.removeprefix(b"data: "))
            await send(message)

        await self._app(scope, receive, send_with_usage if extras.prediction else send)

    def _read(self, path: str, body: bytes) -> Extras:
        fields = msgspec.json.decode(body, type=_Fields)
        anthropics = fields.metadata.get("user_id") if isinstance(fields.metadata, dict) else None
        names = b"\0".join(
            (fields.user, fields.safety_identifier, repr(anthropics).encode() if anthropics else b"")
        )
        user = hashlib.sha256(names).hexdigest() if names.strip(b"\0") else ""
        tokens = []
        if fields.prediction and path in PREDICTING_ROUTES:
            content = fields.prediction.content
            tokens = self._tokenize(
                content if isinstance(content, str) else "".join(each.text for each in content)
            )
            if len(tokens) > self._context:
                raise VLLMValidationError(
                    f"it has {len(tokens):,} tokens, above the context of {self._context:,}"
                )
        return Extras(tokens, user, may_learn=fields.store is not False)
