"""The `/metrics` routes: the whole fleet's metrics, one node's, and service discovery of the nodes."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from configs.schema.policy import Policy
from serve.gateway.model_handle import ModelHandle
from serve.gateway.teams.accounts import Accounts
from serve.protocol.endpoint import Listener
from serve.protocol.errors import Refusal
from serve.protocol.metrics import (
    exposition,
    gateway_families,
    joined,
    model_families,
    pool_families,
    usage_families,
)
from serve.ray.replicas import Replicas
from serve.state import live_state

_ONE_REPLICA = Policy.model_validate({"version": 1, "min_replicas": 1, "max_replicas": 1})


class PrometheusRoutes:
    def __init__(
        self,
        models: Mapping[str, ModelHandle],
        gateways: Replicas,
        accounts: Accounts,
        node: str,
        listener: Listener,
    ) -> None:
        self._models, self._gateways, self._node, self._listener = models, gateways, node, listener
        self._accounts = accounts

    def routes(self) -> list[Route]:
        return [
            Route("/metrics", self._fleet_page),
            Route("/metrics/node", self._node_page),
            Route("/metrics/targets", self._discovery),
        ]

    async def _fleet_page(self, _: Request) -> Response:
        return await self._page(None)

    async def _node_page(self, _: Request) -> Response:
        """One node also reports for all that have no gateway, such as the pods of engines."""
        watched = {self._node, *self._gateways.nodes.values()}
        if self._node != min(watched):
            return await self._page({self._node})
        in_use = {node for each in self._models.values() for node in (each.nodes | each.pool_nodes).values()}
        return await self._page({self._node} | in_use - watched)

    async def _discovery(self, _: Request) -> Response:
        listener, groups = self._listener, []
        for node in sorted({self._node, *self._gateways.nodes.values()}):
            host = node if listener.host in ("0.0.0.0", "::") else listener.host
            labels = {"__metrics_path__": "/metrics/node", "__scheme__": listener.scheme, "node": node}
            address = f"[{host}]:{listener.port}" if ":" in host else f"{host}:{listener.port}"
            groups.append({"targets": [address], "labels": labels})
        return JSONResponse(groups)

    async def _page(self, nodes: set[str] | None) -> Response:
        """The metrics of the replicas on these nodes, or of all replicas."""
        models = dict(self._models)
        answers, pools, gauges, gateways = await asyncio.gather(
            asyncio.gather(*(each.ask_all("metrics", nodes=nodes) for each in models.values())),
            asyncio.gather(*(each.pool_reports(nodes) for each in models.values())),
            asyncio.gather(*map(_gauges, models.values())),
            self._gateways.ask_all("report", nodes=nodes),
        )
        pages = []
        for (name, handle), answered, its_gauges in zip(models.items(), answers, gauges, strict=True):
            its_gauges["replicas"] = len(handle.dispatcher.tracker.healthy() if nodes else answered)
            pages += [({"model": name, "replica": replica}, page) for replica, page in answered]
        pooled = {name: reports for name, reports in zip(models, pools, strict=True) if reports is not None}
        own = [
            *model_families(dict(zip(models, gauges, strict=True))),
            *pool_families(
                pooled, {name: len(models[name].pool_nodes) for name in pooled} if nodes else None
            ),
            *gateway_families(gateways),
        ]
        with contextlib.suppress(Refusal):  # A ledger that cannot be read must not hide the other metrics.
            own += usage_families(await self._accounts.totals(this_host_only=bool(nodes)))
        # Parsing takes tens of ms for each replica, so it runs off the event loop.
        page = await asyncio.to_thread(lambda: exposition([*own, *joined(pages)]))
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _gauges(handle: ModelHandle) -> dict[str, float | None]:
    policy = handle.model.autoscale or _ONE_REPLICA
    scaling, crashes = await asyncio.gather(
        live_state.scaling(handle.application).last_known(),
        live_state.crashes(handle.model.name).last_known(),
    )
    scaling = scaling if handle.model.autoscale else None
    return {
        "replicas_wanted": scaling.wanted if scaling else policy.min_replicas,
        "replicas_granted": scaling.granted if scaling else policy.min_replicas,
        "replicas_min": policy.min_replicas,
        "replicas_max": policy.max_replicas,
        "replica_gpus": handle.gpus,
        "replica_capacity_per_second": scaling.capacity_per_s if scaling else None,
        "engine_crashes": len(crashes.recent(time.time())) if crashes else 0,
        "first_token_target_seconds": policy.first_token_ms / 1000,
        "per_token_target_seconds": policy.per_token_ms / 1000,
    }
