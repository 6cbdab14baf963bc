"""The endpoint's routes. `docs/endpoint.md` describes them."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from configs.schema.fleet import parse_k
from serve.gateway.access_log import Counts, Journal, current_visit
from serve.gateway.asked import Asked
from serve.gateway.auth import Keyring, RequireKey, refusal_response
from serve.gateway.limits import Bodies, read_json
from serve.gateway.relay import Relay
from serve.gateway.scrapes import Scrapes
from serve.gateway.targets import Targets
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
    def __init__(self, by_name: Mapping[str, Targets], started: bool = False) -> None:
        """`by_name` may change meanwhile."""
        self._by_name, self._started = by_name, started
        self._bodies = Bodies()

    def app(self, keyring: Keyring, counts: Counts, scrapes: Scrapes | None = None) -> ASGIApp:
        app = Starlette(
            routes=[
                *(Route(path, self.forward, methods=["POST"]) for path in MODEL_ROUTES),
                Route("/v1/models", self.list_models),
                Route("/v1/models/{name:path}", self.describe_model),
                Route("/health", self.health),
                Route("/speculation", self.speculation, methods=["GET", "PUT"]),
                *(scrapes.routes() if scrapes else ()),
            ],
            exception_handlers=dict.fromkeys((Refusal, HTTPException, ClientDisconnect, Exception), _refuse),
        )
        return Journal(RequireKey(self._bodies.counting(app), keyring), counts)

    def has_started(self) -> bool:
        self._started = self._started or all(each.available for each in self._by_name.values())
        return self._started

    async def forward(self, request: Request) -> Response:
        path = current_visit.get().route = request.scope["path"]
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(400, "send the header `content-type: application/json`")
        body, asked = await read_json(request, Asked)
        targets = self._find(asked.model)
        current_visit.get().model = targets.model.name
        asked.check()
        headers = [header for header in request.headers.raw if header[0] not in _WITHHELD_HEADERS]
        headers.append((b"content-type", b"application/json"))
        if request.headers.get("x-request-id") == current_visit.get().id:
            headers.append((b"x-request-id", current_visit.get().id.encode()))
        call = Call("POST", path, headers, body, tenant=request.scope["tenant"])
        if path in _GENERATING_ROUTES:
            call = replace(call, sequences=asked.sequences(len(body)), prefix=asked.prefix(call.tenant))
        return Relay(targets.respond(call))

    async def list_models(self, _: Request) -> Response:
        cards = await asyncio.gather(*map(_card, self._by_name.values()), return_exceptions=True)
        return _json({"object": "list", "data": [card for card in cards if not isinstance(card, Exception)]})

    async def describe_model(self, request: Request) -> Response:
        return _json(await _card(self._find(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        """Well once every model has started. From then on, one model's trouble is not the whole fleet's."""
        models = {name: targets.available for name, targets in self._by_name.items()}
        return _json({"models": models}, 200 if self.has_started() and any(models.values()) else 503)

    async def speculation(self, request: Request) -> Response:
        if request.method == "PUT":
            current_visit.get().route = "/speculation"
            await self._pin((await read_json(request, _Pin))[1])
        return _json(FleetReport(await asyncio.gather(*map(_report, self._by_name.values()))))

    async def _pin(self, pin: _Pin) -> None:
        targets = self._find(pin.model)
        name, speculation = targets.model.name, targets.model.speculation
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
        await targets.ask_all("sync", PIN_TIMEOUT_S)

    def _find(self, name: str | None) -> Targets:
        if name and name in self._by_name:
            return self._by_name[name]
        if not name and len(self._by_name) == 1:
            return next(iter(self._by_name.values()))
        served = ", ".join(self._by_name)
        if not name:
            raise Refusal(400, f"say which `model` to use: {served}", "model")
        raise Refusal(404, f"The model `{name:.200}` does not exist. This fleet serves: {served}", "model")


async def _card(targets: Targets) -> Any:
    own = {"id": targets.model.name, "root": targets.model.model}
    try:
        async with contextlib.aclosing(targets.respond(Call("GET", "/v1/models", [], b""))) as frames:
            body = b"".join([frame.body async for frame in frames])
    except Refusal:
        if targets.model.min_replicas:
            raise
        return own | {"object": "model", "created": 0, "owned_by": "vllm"}  # Asking would wake it.
    return msgspec.json.decode(body)["data"][0] | own


async def _report(targets: Targets) -> ModelReport:
    model, speculation = targets.model, targets.model.speculation
    replicas = await targets.ask_all("report")
    scaling = await live_state.scaling(targets.application).last_known() if model.autoscale else None
    if speculation is None:
        return ModelReport(model.name, None, None, None, None, replicas, None, scaling)
    k = await live_state.operators_k(model.name).last_known()
    in_force, pool = speculation.k if k is None else k, await targets.pool_reports()
    return ModelReport(
        model.name,
        speculation.method,
        speculation.drafter,
        in_force,
        speculation.max_k,
        replicas,
        pool,
        scaling,
    )


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {path:.200}")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "the request body was cut short")
    return refusal_response(error if isinstance(error, Refusal) else Refusal(500, "the gateway failed"), path)
