"""Errors in the shape that each route's clients parse."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec

_OPENAI_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Unreachable(Exception):
    """A replica cannot be reached, or has stopped in the middle of an answer."""


class Stalled(Unreachable):
    """Its connection is still open, but it has stopped sending heartbeats."""


class Refusal(Exception):
    """An error that the client gets as an HTTP status with a JSON body."""

    def __init__(
        self, status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.headers = status, message, param, dict(headers or {})

    def body(self, path: str) -> bytes:
        if _is_anthropic(path):
            kind = _ANTHROPIC_TYPES.get(
                self.status, "api_error" if self.status >= 500 else "invalid_request_error"
            )
            return msgspec.json.encode({"type": "error", "error": {"type": kind, "message": self.message}})
        kind = _OPENAI_TYPES.get(self.status, HTTPStatus(self.status).phrase.replace(" ", "") + "Error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return msgspec.json.encode({"error": error})

    def event(self, path: str) -> bytes:
        """The same error, for a stream that has already begun."""
        name = b"event: error\n" if _is_anthropic(path) else b""
        return name + b"data: " + self.body(path) + b"\n\n"


def _is_anthropic(path: str) -> bool:
    return path.startswith("/v1/messages")
