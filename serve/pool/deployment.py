"""A pool replica. Ray places, finds and replaces it; no draft passes through Ray."""

import asyncio
import os
import time

import ray
from ray import serve

from autoscale.replicas import PoolUse
from configs.models.snapshots import on_this_host
from serve.autoscaling.meters import Rates
from serve.engine.options import pool_environment, pool_options
from serve.pool.process import PoolProcess
from serve.protocol.reports import PoolReport
from serve.ray.boundary import boundary
from serve.ray.replica_port import bind_to_node_address
from serve.state import live_state, replica_config

POOL_DEPLOYMENT = "pool"


@boundary
class PoolReplica:
    async def __init__(self, version: str, name: str) -> None:  # type: ignore[misc]
        """`version` names the pool's own model, as made by `configs.schema.pool.pool_model`."""
        bind_to_node_address()
        self._model = await asyncio.to_thread(replica_config.load, version)
        model = await asyncio.to_thread(on_this_host, self._model)
        os.environ.update(pool_environment(model))
        self._id = serve.get_replica_context().replica_tag
        self._rates = Rates()
        host, secret = ray.util.get_node_ip_address(), await live_state.link_secret()
        self._process = await asyncio.to_thread(PoolProcess, pool_options(model), host, name, secret)

    async def report(self) -> PoolReport:
        self._process.check_health()
        return PoolReport(self._id, self._process.load)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        rates = self._rates.of(time.monotonic(), {"busy": self._process.load.answering_s})
        return PoolUse(**rates)._asdict()

    async def check_health(self) -> None:
        self._process.check_health()

    def __del__(self) -> None:
        if hasattr(self, "_process"):
            self._process.stop()
