"""Decides whether an exception is the client's fault or the server's. vLLM goes by its type alone.

vLLM reads some fields before it has checked them, and answers the `KeyError` with a 500. It answers any
`ValueError` with a 400 and logs nothing, even if it comes from a bug of ours.
"""

import functools
import logging
import re
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.exceptions import VLLMError

from serve.engine.patches import text_limit
from serve.engine.patches.install import patch
from serve.protocol.asgi import current_request, log_failure
from serve.protocol.errors import Refusal

_REQUEST_READERS = re.compile(
    r"vllm\.(entrypoints\..*protocol|entrypoints\.(anthropic\.serving|openai\.responses\.utils)"
    r"|renderers\.chat_utils|tool_parsers\.utils)"
)
_WRAPPERS = (text_limit.__name__,)  # It only wraps the tokenizer, so its errors count as its caller's.
_SERVING = ("vllm.entrypoints.", "vllm.renderers.", "vllm.parser.", "vllm.tool_parsers.", "vllm.reasoning.")
_AMBIGUOUS_ERRORS = (ValueError, TypeError, OverflowError, LookupError, AttributeError)


def patch_error_handlers(app: Starlette) -> None:
    for kind in (Refusal, *_AMBIGUOUS_ERRORS):
        app.add_exception_handler(kind, _respond)
    app.router.default = _unknown_route
    patch(app, "middleware_stack", None)  # vLLM has built it already, with the old handlers.
    if messages := getattr(app.state, "anthropic_serving_messages", None):  # Its routes catch everything.
        patch(messages, "create_messages", _failing_request(messages.create_messages))
        patch(messages, "count_tokens", _failing_request(messages.count_tokens))
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_without_users_text)


def refusal_for(error: Exception) -> Refusal:
    """What the client is told. Anything that is not its fault is logged."""
    if isinstance(error, Refusal):
        return error
    module = _raised_in(error)
    if isinstance(error, LookupError | AttributeError) and _REQUEST_READERS.fullmatch(module):
        return Refusal(400, f"a field of the request is malformed: {error!s:.200}")
    described = create_error_response(error).error
    if described.code != 500 and (isinstance(error, VLLMError) or module.startswith("vllm.")):
        return Refusal(described.code, described.message, described.param)
    log_failure(error)
    return Refusal(500, "the server failed; its log says where")


def _raised_in(error: Exception) -> str:
    """The innermost module that is vLLM's or ours. A library's error counts as its caller's."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    known = (each for each in reversed(modules) if each.startswith(("vllm.", "serve.")))
    return next((each for each in known if each not in _WRAPPERS), "")


def _failing_request(handle: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    @functools.wraps(handle)
    async def handle_or_fail(*args: Any) -> Any:
        try:
            return await handle(*args)
        except Exception as error:
            current_request.get().fail(refusal_for(error))
            raise

    return handle_or_fail


def _without_users_text(record: logging.LogRecord) -> bool:
    """vLLM logs a request's exceptions with their messages, which may quote the request."""
    if record.exc_info and (error := record.exc_info[1]) and record.name.startswith(_SERVING):
        place = "".join(traceback.format_tb(error.__traceback__))
        record.msg, record.args, record.exc_info = "%s at\n%s", (type(error).__name__, place), None
    return True


async def _unknown_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    raise Refusal(404, f"this model does not serve {scope['path']}", "model")


async def _respond(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    return Response(refusal.body(request.scope["path"]), refusal.status, media_type="application/json")
