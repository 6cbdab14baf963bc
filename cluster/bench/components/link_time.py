"""Measures the time that the link to a pool takes in a step, with both real ends and a simulated drafter."""

import gc
import multiprocessing
import random
import secrets
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from autoscale.speculation.marginal import MarginalCosts
from cluster.bench.figures import Spread
from configs.errors import UserError
from serve.link.client import PoolClient
from serve.link.connection import Address
from serve.pool.loop import serve_targets
from serve.protocol.drafts import DrafterCapacity, Guess, Job, Pass
from serve.protocol.reports import PoolLoad

REQUESTS, K, VOCABULARY, STEPS = 32, 7, 150_000, 300
VERIFY_S = 0.01
CAPACITY = DrafterCapacity(
    100_000, 16, 8192, VOCABULARY, state_bytes=0, tokens=2048, rows=512, rows_ahead=REQUESTS
)


@dataclass(frozen=True)
class LinkTime:
    """Each spread is over the runs' means."""

    requests: int
    link_s: Spread
    """The target's wait minus the pool's work: encoding, encryption, sockets and validation."""
    wait_s: Spread
    """The whole wait, including the pool's batching. The simulated drafter's passes take no time."""


def measure_link(repeats: int) -> LinkTime:
    context, secret = multiprocessing.get_context("spawn"), secrets.token_bytes(32)
    ours, theirs = context.Pipe(duplex=False)
    pool = context.Process(target=_pool, args=(secret, theirs), daemon=True)
    pool.start()
    gc.freeze()  # As vLLM's engine does.
    try:
        address = Address("127.0.0.1", ours.recv(), "simulated", secret)
        runs = [_run(address, random.Random(seed)) for seed in range(repeats)]
    finally:
        pool.kill()
    return LinkTime(REQUESTS, *map(Spread.of, zip(*runs, strict=True)))


def _pool(secret: bytes, port: Connection) -> None:
    def guess(work: Pass) -> list[Guess]:
        return [Guess([(row.tokens[-1] + 1) % VOCABULARY], [0.9]) for row in work.rows]

    def report(load: PoolLoad) -> None:
        if not port.closed:
            port.send(load.port)
            port.close()

    serve_targets(CAPACITY, guess, "127.0.0.1", "simulated", secret, report)


def _run(address: Address, rng: random.Random) -> tuple[float, float]:
    client, costs = PoolClient(VOCABULARY), MarginalCosts.free()
    client.connect(address)
    while not client.is_ready:
        if problem := client.state().problem:
            raise UserError(f"the link could not be made: {problem}")
        time.sleep(0.01)
    unsent = {secrets.token_hex(20): rng.choices(range(VOCABULARY), k=50) for _ in range(REQUESTS)}
    waits = []
    for _ in range(STEPS):
        jobs = [Job(request, client.sent.get(request, 0), tokens, K) for request, tokens in unsent.items()]
        began = time.perf_counter()
        drafts = client.ask(jobs, costs, wait_s=5.0)
        waits.append(time.perf_counter() - began)
        for draft in drafts:
            unsent[draft.request] = [*draft.tokens[: rng.randint(0, K)], rng.randrange(VOCABULARY)]
        time.sleep(VERIFY_S)
    state = client.state()
    if state.drafts != REQUESTS * STEPS:
        raise UserError(f"the link lost drafts: {state.problem or 'they were late'}")
    wait_s = statistics.mean(waits)
    return wait_s - (state.round_trip_s - state.link_s) / STEPS, wait_s
