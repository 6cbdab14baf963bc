"""vLLM looks into some fields before it has checked their types, and calls the failure a 500."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from serve.errors import Refusal
from serve.exchange import current_exchange


def refuse_misshapen_requests(app: Starlette) -> None:
    for kind in (AttributeError, LookupError):
        app.add_exception_handler(kind, _refuse)
    app.middleware_stack = None  # vLLM has built it already, with the handlers as they were.


async def _refuse(request: Request, error: Exception) -> Response:
    if current_exchange.get().is_admitted:
        raise error
    refusal = Refusal(400, f"a field of the request has the wrong shape: {error!s:.200}")
    return Response(refusal.body(request.scope["path"]), refusal.status, media_type="application/json")
