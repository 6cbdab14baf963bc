"""One key's short stream, alone and while another key sends the costliest requests that we know of."""

import asyncio
import io
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

from cluster.bench.components.hostile import Hostile, hostile_requests
from cluster.bench.figures import Spread
from cluster.bench.scenario import Phase
from cluster.bench.servers import ServerProcess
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
    replica_growth_bytes: int
    """The same for the replica and its engine alone."""


@dataclass(frozen=True)
class Neighbours:
    alone_s: Spread
    disturbances: list[Disturbance]


class Memory:
    def __init__(self, server: ServerProcess) -> None:
        engine = next(each for each in server.processes() if each.name().startswith("VLLM::EngineCor"))
        self._replica = [psutil.Process(engine.ppid()), engine, *engine.children()]
        self._before = self._bytes()

    def growth(self) -> tuple[int, int]:
        host, replica = self._bytes()
        return host - self._before[0], replica - self._before[1]

    def _bytes(self) -> tuple[int, int]:
        """The whole host's but for ours, and the replica's."""
        host = psutil.virtual_memory()
        others = host.total - host.available - psutil.Process().memory_info().rss
        return others, sum(process.memory_info().rss for process in self._replica)


async def measure_neighbours(
    hostile: Endpoint, neighbour: Endpoint, phase: Phase, repeats: int, server: ServerProcess
) -> Neighbours:
    """Each costly request is sent again and again, until `repeats` streams have run beside it."""
    prompt = load_prompts(phase.workload)[0]
    async with session() as http:

        async def stream_s() -> float:
            return (await ask(http, neighbour, phase, prompt)).total_s

        async def beside(request: Hostile, memory: Memory) -> Disturbance:
            body = request.body(hostile.model)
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
            growth = await _within_caps(name, asyncio.gather(sending, keep_streaming()), memory)
            return Disturbance(name, sorted(statuses), Spread.of(times), *growth)

        for _ in range(repeats):  # Warms the engine and its cache.
            await stream_s()
        requests = hostile_requests(await _max_model_len(http, neighbour))
        alone, disturbances, memory = [], [], Memory(server)
        for request in requests:
            alone.append(await stream_s())
            disturbances.append(await beside(request, memory))
    return Neighbours(Spread.of(alone), disturbances)


async def _within_caps(name: str, work: asyncio.Future[Any], memory: Memory) -> tuple[int, int]:
    """Waits for the work, and returns the most that the host's memory grew, and the replica's."""
    loop, host_bytes, replica_bytes = asyncio.get_running_loop(), 0, 0
    deadline = loop.time() + TIME_CAP_S
    while not (await asyncio.wait([work], timeout=SAMPLE_PERIOD_S))[0]:
        host_bytes, replica_bytes = map(max, (host_bytes, replica_bytes), memory.growth())
        if host_bytes > MEMORY_CAP_BYTES or loop.time() > deadline:
            work.cancel()
            raise UserError(f"{name} passed the cap of {MEMORY_CAP_BYTES >> 30} GiB or {TIME_CAP_S} s")
    work.result()
    return host_bytes, replica_bytes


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
