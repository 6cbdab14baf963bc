"""The endpoint: its middleware, its routes, and the parts behind them. `docs/endpoint.md` describes it."""

import asyncio
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from serve.engine.options import VLLM_VERSION
from serve.gateway.access_log import AccessLog, current_record
from serve.gateway.auth import HEALTH_ROUTES, Keyring, RequireKey, refusal_response
from serve.gateway.directory import ModelDirectory, Served
from serve.gateway.forwarding import Forwarder
from serve.gateway.gateways import Gateways
from serve.gateway.limits import BodyBudget, read_json
from serve.gateway.model_handle import ModelHandle, fetch
from serve.gateway.operator.logs import LogRoutes
from serve.gateway.operator.pages import PAGE_ROUTES, PageRoutes
from serve.gateway.operator.speculation import SpeculationRoutes
from serve.gateway.operator.usage import UsageRoutes
from serve.gateway.relay import Relay, json_response
from serve.gateway.request_fields import INVOCATIONS, MODEL_ROUTES, RequestFields
from serve.gateway.responses import routes as responses
from serve.gateway.teams.accounts import Accounts
from serve.gateway.teams.limiter import Limiter
from serve.protocol.endpoint import PROBE_ROUTE
from serve.protocol.errors import Refusal


class Routes:
    def __init__(
        self,
        models: Mapping[str, ModelHandle],
        gateways: Gateways,
        ledger: Path,
        logs: Path,
        started: bool = False,
        usage_archive: Path | None = None,
    ) -> None:
        """`models` is by name. The deployment changes it in place when the fleet changes."""
        self._directory, self._started = ModelDirectory(models), started
        self.log, self._limiter = AccessLog(), Limiter(gateways)
        self.accounts = Accounts(ledger, gateways, usage_archive)
        self._forwarder = Forwarder(self._directory, self._limiter, self.accounts)
        self._responses = responses.ResponseRoutes(self._forwarder, gateways)
        self._log_routes = LogRoutes(self.log, logs, gateways)

    def app(
        self, keyring: Keyring, more: Sequence[Route] = (), allowed_origins: Sequence[str] = ()
    ) -> ASGIApp:
        errors = (Refusal, HTTPException, ClientDisconnect, Exception)
        app = Starlette(
            routes=[
                *(
                    Route(path, self._forward, methods=["POST"])
                    for path in MODEL_ROUTES
                    if path != responses.PATH
                ),
                *self._responses.routes(),
                Route("/v1/models", self._list_models),
                Route("/v1/models/{name:path}", self._describe_model),
                Route("/tokenizer_info", self._tokenizer_info),
                *(Route(path, self._health, methods=["GET", "POST"]) for path in HEALTH_ROUTES),
                Route(PROBE_ROUTE, _probe),
                Route("/version", _version),
                *SpeculationRoutes(self._directory).routes(),
                *UsageRoutes(self.accounts).routes(),
                *self._log_routes.routes(),
                *PageRoutes(self._directory).routes(),
                *more,
            ],
            exception_handlers=dict.fromkeys(errors, _error_response),
        )
        guarded = RequireKey(
            BodyBudget().middleware(app),
            keyring,
            allowed_origins,
            (*HEALTH_ROUTES, PROBE_ROUTE, *PAGE_ROUTES),
        )
        logged = self.log.middleware(guarded)
        if not allowed_origins:
            return logged
        return CORSMiddleware(
            logged, allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    def has_started(self) -> bool:
        self._started = self._started or all(each.available for each in self._directory.handles.values())
        return self._started

    async def keep_up(self) -> None:
        """Call it every 2 s."""
        self._responses.store.expire()
        await self._limiter.report_all()

    async def _forward(self, request: Request) -> Response:
        """Sends a request to a replica of the model that it names, and relays the response."""
        path = current_record.get().route = request.scope["path"]
        body, fields = await read_json(request, RequestFields)
        return Relay(
            self._forwarder.frames(request, fields.route() if path == INVOCATIONS else path, body, fields)
        )

    async def _list_models(self, request: Request) -> Response:
        visible = self._directory.visible(request.scope["key"])
        handles = {each.handle.model.name: each.handle for each in visible}
        cards = await asyncio.gather(*map(_model_card, handles.values()), return_exceptions=True)
        by_model = {name: card for name, card in zip(handles, cards, strict=True) if isinstance(card, dict)}
        listed = [
            _card_of(each, name, card)
            for each in visible
            if (card := by_model.get(each.handle.model.name))
            for name in each.names
        ]
        return json_response({"object": "list", "data": listed})

    async def _describe_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        served = self._directory.find(request.scope["key"], name)
        return json_response(_card_of(served, name or served.name, await _model_card(served.handle)))

    async def _tokenizer_info(self, request: Request) -> Response:
        served = self._directory.find(request.scope["key"], request.query_params.get("model"))
        return Response(await fetch(served.handle, "/tokenizer_info"), media_type="application/json")

    async def _health(self, _: Request) -> Response:
        """503 until every model has started. After that, 200 as long as any model is available."""
        models = {name: handle.available for name, handle in self._directory.handles.items()}
        return json_response({"models": models}, 200 if self.has_started() and any(models.values()) else 503)


async def _model_card(handle: ModelHandle) -> dict[str, Any]:
    try:
        card: dict[str, Any] = msgspec.json.decode(await fetch(handle, "/v1/models"))["data"][0]
    except Refusal:
        if handle.model.min_replicas:
            raise
        card = {"object": "model", "created": 0, "owned_by": "vllm"}  # Scaled to zero.
    return card | {"root": handle.model.model}


def _card_of(served: Served, name: str, card: dict[str, Any]) -> dict[str, Any]:
    return (
        card
        | {"id": name}
        | ({"root": name, "parent": served.handle.model.name} if served.is_adapter else {})
    )


async def _probe(_: Request) -> Response:
    """It ignores the models: a gateway that has none must still get requests, to hold or to refuse them."""
    return Response("success", media_type="text/plain")


async def _version(_: Request) -> Response:
    """`version` is vLLM's, as clients of `vllm serve` expect."""
    return json_response({"version": VLLM_VERSION, "specfleet": metadata.version("specfleet")})


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {path:.200}")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "the request body was cut short")
    return refusal_response(error if isinstance(error, Refusal) else Refusal(500, "the gateway failed"), path)
