"""One key's short stream, alone and while another key sends the costliest requests that we know of."""

import asyncio
import io
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import psutil

from cluster.bench.components.hostile import Hostile, hostile_requests
from cluster.bench.figures import Spread
from cluster.bench.scenario import Phase
from cluster.bench.traffic import Endpoint, ask, session
from cluster.bench.workloads import load_prompts
from configs.errors import UserError

MEMORY_CAP_BYTES = 4 << 30
TIME_CAP_S = 300
PATIENCE_S, CLIENT_LEFT = 30, 499
SAMPLE_PERIOD_S = 0.02


@dataclass(frozen=True)
class Disturbance:
    request: str
    statuses: list[int]
    """That the costly request was answered with."""
    stream_s: Spread
    """The neighbour's."""
    growth_bytes: int
    """The host's highest use of memory, over its use before the first costly request."""


@dataclass(frozen=True)
class Neighbours:
    alone_s: Spread
    disturbances: list[Disturbance]


@dataclass(frozen=True)
class TwoKeys:
    hostile: str
    neighbour: str

    @classmethod
    def written_to(cls, file: Path) -> "TwoKeys":
        keys = cls(secrets.token_hex(), secrets.token_hex())
        listed = [{"name": name, "key": key} for name, key in vars(keys).items()]
        file.write_bytes(msgspec.json.encode({"keys": listed}))
        return keys


async def measure_neighbours(endpoint: Endpoint, keys: TwoKeys, phase: Phase, repeats: int) -> Neighbours:
    """Each costly request is sent again and again, until `repeats` streams have run beside it."""
    hostile, neighbour = (
        replace(endpoint, headers={"authorization": f"Bearer {key}"})
        for key in (keys.hostile, keys.neighbour)
    )
    prompt = load_prompts(phase.workload)[0]
    async with session() as http:

        async def stream_s() -> float:
            return (await ask(http, neighbour, phase, prompt)).total_s

        async def beside(request: Hostile, before_bytes: int) -> Disturbance:
            body = request.body(endpoint.model)
            statuses: set[int] = set()
            times: list[float] = []

            async def keep_sending() -> None:
                while len(times) < repeats:
                    statuses.add(await _status(http, hostile, request.path, body))

            async def keep_streaming() -> None:
                while len(times) < repeats or not sending.done():
                    times.append(await stream_s())

            sending = asyncio.create_task(keep_sending())
            name = f"{request.path}: {request.name}"
            growth_bytes = await _within_caps(name, asyncio.gather(sending, keep_streaming()), before_bytes)
            return Disturbance(name, sorted(statuses), Spread.of(times), growth_bytes)

        for _ in range(repeats):  # Warms the engine and its cache.
            await stream_s()
        requests = hostile_requests(await _max_model_len(http, neighbour))
        alone, disturbances, before_bytes = [], [], _others_bytes()
        for request in requests:
            alone.append(await stream_s())
            disturbances.append(await beside(request, before_bytes))
    return Neighbours(Spread.of(alone), disturbances)


async def _within_caps(name: str, work: asyncio.Future[Any], before_bytes: int) -> int:
    """Waits for the work, and returns the most that memory grew."""
    loop, growth_bytes = asyncio.get_running_loop(), 0
    deadline = loop.time() + TIME_CAP_S
    while not (await asyncio.wait([work], timeout=SAMPLE_PERIOD_S))[0]:
        growth_bytes = max(growth_bytes, _others_bytes() - before_bytes)
        if growth_bytes > MEMORY_CAP_BYTES or loop.time() > deadline:
            work.cancel()
            raise UserError(f"{name} passed the cap of {MEMORY_CAP_BYTES >> 30} GiB or {TIME_CAP_S} s")
    work.result()
    return growth_bytes


def _others_bytes() -> int:
    """The whole host's, but for ours. Adding up the fleet's processes would take a core from them."""
    memory = psutil.virtual_memory()
    return int(memory.total - memory.available - psutil.Process().memory_info().rss)


async def _status(http: aiohttp.ClientSession, endpoint: Endpoint, path: str, body: bytes) -> int:
    """A request that is made to pay for its own cost can take many minutes, so its client leaves."""
    headers = {**endpoint.headers, "content-type": "application/json"}
    try:
        async with asyncio.timeout(PATIENCE_S):
            async with http.post(endpoint.url + path, data=io.BytesIO(body), headers=headers) as response:
                await response.read()
                return response.status
    except TimeoutError:
        return CLIENT_LEFT


async def _max_model_len(http: aiohttp.ClientSession, endpoint: Endpoint) -> int:
    request = {"model": endpoint.model, "prompt": "a"}
    async with http.post(f"{endpoint.url}/tokenize", json=request, headers=endpoint.headers) as response:
        return int((await response.json())["max_model_len"])
