"""`/speculation`: each model's state, pinning its K, and steering its learning."""

import asyncio
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from configs.schema.fleet import parse_k
from serve.gateway.access_log import current_record
from serve.gateway.directory import ModelDirectory
from serve.gateway.limits import read_json
from serve.gateway.model_handle import ModelHandle
from serve.gateway.relay import json_response
from serve.protocol.errors import Refusal, Unreachable
from serve.protocol.reports import FleetReport, ModelReport
from serve.state import live_state

LEARNING = "/speculation/learning"
PIN_TIMEOUT_S = 30.0


class _Pin(msgspec.Struct, forbid_unknown_fields=True):
    k: int | str
    model: str | None = None


class _Learn(msgspec.Struct, forbid_unknown_fields=True):
    action: Literal["start_round", "roll_back"]
    model: str | None = None


class SpeculationRoutes:
    def __init__(self, directory: ModelDirectory) -> None:
        self._directory = directory

    def routes(self) -> list[Route]:
        return [
            Route("/speculation", self._speculation, methods=["GET", "PUT"]),
            Route(LEARNING, self._learn, methods=["POST"]),
        ]

    async def _learn(self, request: Request) -> Response:
        """Any replica will do, since they share the model's history."""
        current_record.get().route = LEARNING
        _, asked = await read_json(request, _Learn, any_type=True)
        handle = self._directory.find(request.scope["key"], asked.model).handle
        try:
            problem = await handle.ask(min(handle.nodes, default=""), "learn", PIN_TIMEOUT_S, asked.action)
        except Unreachable:
            raise Refusal(503, f"no replica of {handle.model.name} answers") from None
        if problem:
            raise Refusal(400, f"{handle.model.name} cannot learn: {problem}", "model")
        return await self._speculation(request)

    async def _speculation(self, request: Request) -> Response:
        key = request.scope["key"]
        if request.method == "PUT":
            current_record.get().route = "/speculation"
            _, pin = await read_json(request, _Pin, any_type=True)
            served = self._directory.find(key, pin.model)
            if served.is_adapter:
                raise Refusal(400, f"an adapter has the K of its model, {served.handle.model.name}", "model")
            await _pin(served.handle, pin)
        handles = (each.handle for each in self._directory.visible(key) if not each.is_adapter)
        return json_response(FleetReport(await asyncio.gather(*map(_report, handles))))


async def _pin(handle: ModelHandle, pin: _Pin) -> None:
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
