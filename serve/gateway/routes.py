"""The endpoint's routes. `docs/endpoint.md` describes them."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from configs.schema.fleet import parse_k
from serve.engine.options import VLLM_VERSION
from serve.gateway.access_log import AccessLog, RequestCounts, current_record
from serve.gateway.auth import HEALTH_ROUTES, Keyring, RequireKey, refusal_response
from serve.gateway.limits import BodyBudget, read_json
from serve.gateway.model_handle import ModelHandle
from serve.gateway.prometheus import PrometheusRoutes
from serve.gateway.relay import Relay
from serve.gateway.request_fields import RequestFields
from serve.protocol.errors import Refusal
from serve.protocol.frames import Call
from serve.protocol.reports import FleetReport, ModelReport
from serve.state import live_state

_GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
MODEL_ROUTES = (*_GENERATING_ROUTES, "/v1/messages/count_tokens", "/tokenize", "/detokenize")
PIN_TIMEOUT_S = 30.0
_WITHHELD_HEADERS = (
    b"authorization",
    b"x-api-key",
    b"x-request-id",
    b"content-type",
    b"content-length",
    b"transfer-encoding",
)


class _Pin(msgspec.Struct, forbid_unknown_fields=True):
    k: int | str
    model: str | None = None


class Routes:
    def __init__(self, models: Mapping[str, ModelHandle], started: bool = False) -> None:
        """`models` is by name. The deployment changes it in place when the fleet changes."""
        self._models, self._started = models, started
        self._body_budget = BodyBudget()

    def app(
        self,
        keyring: Keyring,
        counts: RequestCounts,
        prometheus: PrometheusRoutes | None = None,
        allowed_origins: Sequence[str] = (),
    ) -> ASGIApp:
        errors = (Refusal, HTTPException, ClientDisconnect, Exception)
        app = Starlette(
            routes=[
                *(Route(path, self.forward, methods=["POST"]) for path in MODEL_ROUTES),
                Route("/v1/models", self.list_models),
                Route("/v1/models/{name:path}", self.describe_model),
                *(Route(path, self.health, methods=["GET", "POST"]) for path in HEALTH_ROUTES),
                Route("/version", _version),
                Route("/speculation", self.speculation, methods=["GET", "PUT"]),
                *(prometheus.routes() if prometheus else ()),
            ],
            exception_handlers=dict.fromkeys(errors, _error_response),
        )
        logged = AccessLog(RequireKey(self._body_budget.middleware(app), keyring, allowed_origins), counts)
        if not allowed_origins:
            return logged
        return CORSMiddleware(
            logged, allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    def has_started(self) -> bool:
        self._started = self._started or all(each.available for each in self._models.values())
        return self._started

    async def forward(self, request: Request) -> Response:
        """Sends a request to a replica of the model that it names, and relays the response."""
        path, record = request.scope["path"], current_record.get()
        record.route = path
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(400, "send the header `content-type: application/json`")
        body, fields = await read_json(request, RequestFields)
        handle = self._find(request, fields.model)
        record.model = handle.model.name
        fields.check_limits()
        headers = [header for header in request.headers.raw if header[0] not in _WITHHELD_HEADERS]
        headers.append((b"content-type", b"application/json"))
        if request.headers.get("x-request-id") == record.id:
            headers.append((b"x-request-id", record.id.encode()))
        call = Call("POST", path, headers, body, tenant=request.scope["tenant"])
        if path in _GENERATING_ROUTES:
            sequences = fields.count_sequences(len(body))
            call = replace(call, sequences=sequences, prefix=fields.prefix(call.tenant))
        return Relay(handle.request(call))

    async def list_models(self, request: Request) -> Response:
        handles = self._visible(request)
        cards = await asyncio.gather(*map(_model_card, handles), return_exceptions=True)
        listed = [
            card | {"id": name}
            for handle, card in zip(handles, cards, strict=True)
            if not isinstance(card, BaseException)
            for name in handle.model.names
        ]
        return _json({"object": "list", "data": listed})

    async def describe_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        handle = self._find(request, name)
        return _json(await _model_card(handle) | {"id": name or handle.model.name})

    async def health(self, _: Request) -> Response:
        """503 until every model has started. After that, 200 as long as any model is available."""
        models = {name: handle.available for name, handle in self._models.items()}
        return _json({"models": models}, 200 if self.has_started() and any(models.values()) else 503)

    async def speculation(self, request: Request) -> Response:
        if request.method == "PUT":
            current_record.get().route = "/speculation"
            _, pin = await read_json(request, _Pin)
            await self._pin(self._find(request, pin.model), pin)
        return _json(FleetReport(await asyncio.gather(*map(_report, self._visible(request)))))

    async def _pin(self, handle: ModelHandle, pin: _Pin) -> None:
        name, speculation = handle.model.name, handle.model.speculation
        if speculation is None:
            raise Refusal(400, f"the model {name} has no `speculation` in its fleet file", "model")
        try:
            k = parse_k(pin.k)
        except ValueError as error:
            raise Refusal(400, str(error), "k") from None
        if k != "adaptive" and k > speculation.max_k:
            raise Refusal(400, f"K is {k}, above the max_k of {name}, which is {speculation.max_k}", "k")
        if not await live_state.operators_k(name).try_put(k, PIN_TIMEOUT_S):
            raise Refusal(503, "K cannot be changed while the cluster's head is down")
        await handle.ask_all("sync", PIN_TIMEOUT_S)

    def _visible(self, request: Request) -> list[ModelHandle]:
        """The models that the request's key may use. To it, the others do not exist."""
        allowed = request.scope["models"]
        return [
            handle
            for handle in self._models.values()
            if allowed is None or any(name in allowed for name in handle.model.names)
        ]

    def _find(self, request: Request, name: str | None) -> ModelHandle:
        handles = self._visible(request)
        for handle in handles:
            if name in handle.model.names or (not name and len(handles) == 1):
                return handle
        served = ", ".join(handle.model.name for handle in handles) or "nothing to this key"
        if not name:
            raise Refusal(400, f"say which `model` to use: {served}", "model")
        raise Refusal(404, f"The model `{name:.200}` does not exist. This fleet serves: {served}", "model")


async def _model_card(handle: ModelHandle) -> Any:
    own = {"id": handle.model.name, "root": handle.model.model}
    try:
        async with contextlib.aclosing(handle.request(Call("GET", "/v1/models", [], b""))) as frames:
            body = b"".join([frame.body async for frame in frames])
    except Refusal:
        if handle.model.min_replicas:
            raise
        return own | {"object": "model", "created": 0, "owned_by": "vllm"}  # Scaled to zero.
    return msgspec.json.decode(body)["data"][0] | own


async def _report(handle: ModelHandle) -> ModelReport:
    model, speculation = handle.model, handle.model.speculation
    replicas = await handle.ask_all("report")
    scaling = await live_state.scaling(handle.application).last_known() if model.autoscale else None
    if speculation is None:
        return ModelReport(model.name, None, None, None, None, replicas, None, scaling)
    pinned = await live_state.operators_k(model.name).last_known()
    k = speculation.k if pinned is None else pinned
    pool = await handle.pool_reports()
    return ModelReport(
        model.name,
        speculation.method,
        speculation.drafter,
        k,
        speculation.max_k,
        replicas,
        pool,
        scaling,
    )


async def _version(_: Request) -> Response:
    """`version` is vLLM's, as clients of `vllm serve` expect."""
    return _json({"version": VLLM_VERSION, "specfleet": metadata.version("specfleet")})


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {path:.200}")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "the request body was cut short")
    return refusal_response(error if isinstance(error, Refusal) else Refusal(500, "the gateway failed"), path)
