"""The endpoint's routes. `docs/endpoint.md` describes them."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.core import GaugeMetricFamily
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from configs.fleet import parse_k
from configs.pool import pool_name
from serve import live_state
from serve.errors import Refusal
from serve.frames import Call
from serve.gateway.guard import RequireKey, read_json, refusal_response
from serve.gateway.relay import Relay
from serve.gateway.targets import Targets
from serve.metrics import exposition, joined, pool_families
from serve.reports import FleetReport, ModelReport

MODEL_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
)
PIN_TIMEOUT_S = 30.0
_WITHHELD_HEADERS = (
    b"authorization",
    b"x-api-key",
    b"origin",
    b"content-type",
    b"content-length",
    b"transfer-encoding",
)


class _Addressed(msgspec.Struct):
    model: str | None = None


class _Pin(msgspec.Struct, forbid_unknown_fields=True):
    k: int | str
    model: str | None = None


def build_app(targets: Sequence[Targets], api_key: str | None) -> ASGIApp:
    routes = _Routes(targets)
    app = Starlette(
        routes=[
            *(Route(path, routes.forward, methods=["POST"]) for path in MODEL_ROUTES),
            Route("/v1/models", routes.list_models),
            Route("/v1/models/{name:path}", routes.describe_model),
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
            Route("/speculation", routes.speculation, methods=["GET", "PUT"]),
        ],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, ClientDisconnect, Exception), _refuse),
    )
    return RequireKey(app, api_key) if api_key else app


class _Routes:
    def __init__(self, targets: Sequence[Targets]) -> None:
        self._by_name = {target.model.name: target for target in targets}
        self._started = False

    async def forward(self, request: Request) -> Response:
        body, addressed = await read_json(request, _Addressed)
        headers = [header for header in request.headers.raw if header[0] not in _WITHHELD_HEADERS]
        call = Call("POST", request.scope["path"], [*headers, (b"content-type", b"application/json")], body)
        return Relay(self._find(addressed.model).respond(call))

    async def list_models(self, _: Request) -> Response:
        cards = await asyncio.gather(*map(_card, self._by_name.values()), return_exceptions=True)
        return _json({"object": "list", "data": [card for card in cards if not isinstance(card, Exception)]})

    async def describe_model(self, request: Request) -> Response:
        return _json(await _card(self._find(request.path_params["name"])))

    async def health(self, _: Request) -> Response:
        """Well once every model has started. From then on, one model's trouble is not the whole fleet's."""
        models = {name: targets.available for name, targets in self._by_name.items()}
        self._started = self._started or all(models.values())
        return _json({"models": models}, 200 if self._started and any(models.values()) else 503)

    async def metrics(self, _: Request) -> Response:
        answers = await asyncio.gather(*(targets.ask_all("metrics") for targets in self._by_name.values()))
        replicas = GaugeMetricFamily("specfleet_replicas", "Replicas that answer.", labels=["model"])
        pages = []
        for name, answered in zip(self._by_name, answers, strict=True):
            replicas.add_metric([name], len(answered))
            pages += [({"model": name, "replica": replica}, page) for replica, page in answered]
        pools = {
            name: await each.pool_reports() for name, each in self._by_name.items() if pool_name(each.model)
        }
        own = [replicas, *pool_families(pools)]
        # Parsing takes tens of ms for each replica, which streams should not wait for.
        page = await asyncio.to_thread(lambda: exposition([*own, *joined(pages)]))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def speculation(self, request: Request) -> Response:
        if request.method == "PUT":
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
        await live_state.operators_k(name).put(k)
        await targets.ask_all("sync", PIN_TIMEOUT_S)

    def _find(self, name: str | None) -> Targets:
        if name in self._by_name:
            return self._by_name[name]
        if not name and len(self._by_name) == 1:
            return next(iter(self._by_name.values()))
        served = ", ".join(self._by_name)
        if not name:
            raise Refusal(400, f"say which `model` to use: {served}", "model")
        raise Refusal(404, f"The model `{name:.200}` does not exist. This fleet serves: {served}", "model")


async def _card(targets: Targets) -> Any:
    async with contextlib.aclosing(targets.respond(Call("GET", "/v1/models", [], b""))) as frames:
        body = b"".join([frame.body async for frame in frames])
    return msgspec.json.decode(body)["data"][0] | {"root": targets.model.model}


async def _report(targets: Targets) -> ModelReport:
    name, speculation = targets.model.name, targets.model.speculation
    replicas = await targets.ask_all("report")
    if speculation is None:
        return ModelReport(name, None, None, None, None, replicas)
    k = await live_state.operators_k(name).get()
    pool = await targets.pool_reports() if speculation.is_separate else None
    in_force = speculation.k if k is None else k
    return ModelReport(
        name, speculation.method, speculation.drafter, in_force, speculation.max_k, replicas, pool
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
