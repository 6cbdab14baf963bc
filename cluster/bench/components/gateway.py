"""The latency and CPU cost of one real gateway, which relays tokens from a simulated target."""

import asyncio
import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import psutil

from cluster.bench.figures import Spread
from cluster.bench.traffic import session
from cluster.common import keys
from cluster.common.console import progress
from cluster.common.host import reserved_port
from cluster.local.embedded import embedded_cluster
from configs.schema.fleet import Model
from configs.schema.keys import MAX_LIMIT, Key, Limits, digest
from serve.protocol.endpoint import USAGE_VARIABLE

RUN_S = 4
LOADS = ((64, 50), (256, 50), (256, 100))
_SECRET = secrets.token_hex()  # Its key has every limit, so that their cost is measured too.


@dataclass(frozen=True)
class GatewayLoad:
    streams: int
    tokens_per_s_each: int
    late_s: Spread
    """Each run's median, from when a token was due until the client had it."""
    tokens_per_core_s: Spread
    """Tokens relayed for each second of the gateway's CPU time."""


def measure_gateway(repeats: int, loads: Sequence[tuple[int, int]] = LOADS) -> list[GatewayLoad]:
    model = Model(name="simulated", model="simulated/none", accelerator="cpu")
    with (
        reserved_port("127.0.0.1", 0) as port,
        _scratch_ledger(),
        embedded_cluster() as cluster,
        progress("Measuring") as tick,
    ):
        from cluster.bench.components.token_source import (
            TokenSource,  # These import Ray, so they follow its start.
        )
        from serve.applications import gateway_application, target_application

        keys.publish([Key("bench", digest(_SECRET.encode()), limits=Limits(*[MAX_LIMIT] * 3))])
        cluster.run(
            [target_application(model, TokenSource), gateway_application([model], "127.0.0.1", port, 1)], tick
        )
        gateway = next(
            p for p in psutil.Process().children(recursive=True) if "Gateway" in "".join(p.cmdline())
        )
        measured = []
        for streams, rate in loads:
            runs = [asyncio.run(_run(port, gateway, streams, rate)) for _ in range(repeats)]
            measured.append(GatewayLoad(streams, rate, *map(Spread.of, zip(*runs, strict=True))))
            tick()
        return measured


@contextlib.contextmanager
def _scratch_ledger() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ[USAGE_VARIABLE] = folder
        yield


async def _run(port: int, gateway: psutil.Process, streams: int, rate: int) -> tuple[float, float]:
    from cluster.bench.components.token_source import due_time

    late = []
    async with session() as http:

        async def stream() -> None:
            request = {"tokens_per_s": rate, "max_tokens": rate * RUN_S}
            async with http.post(
                f"http://127.0.0.1:{port}/v1/chat/completions", json=request, headers={"x-api-key": _SECRET}
            ) as response:
                response.raise_for_status()
                async for line in response.content:
                    if line.startswith(b"data"):
                        late.append(time.monotonic() - due_time(line))

        used_s = sum(gateway.cpu_times()[:2])
        await asyncio.gather(*(stream() for _ in range(streams)))
    return Spread.of(late).median, len(late) / (sum(gateway.cpu_times()[:2]) - used_s)
