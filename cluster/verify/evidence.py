"""Running the fleet and then plain vLLM. A large model fills its GPUs, so they never run together."""

import asyncio
import itertools
import secrets
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from cluster.bench.comparison.rivals import on_its_own_cores
from cluster.bench.figures import tokens_per_s
from cluster.bench.scenario import Scenario
from cluster.bench.servers import fleet_server, vllm_server
from cluster.bench.traffic import Endpoint, send
from cluster.bench.workloads import load_prompts
from cluster.common.client import FleetClient
from cluster.common.console import progress
from cluster.common.processes import owning_descendants
from cluster.verify.parity import (
    agreement,
    compare_streams,
    sample_again,
    stream_again,
    stream_while_k_changes,
)
from cluster.verify.verdict import Control, Evidence, Speed
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model
from serve.engine.options import stock_options


class Timed(NamedTuple):
    tokens_per_s: float
    steps_by_launch: dict[str, int]
    steps_by_k: dict[int, int]


def gather(model: Model, scenarios: Sequence[Scenario], repeats: int) -> Evidence:
    phases = [phase for scenario in scenarios for phase in scenario.phases]
    workloads = map(load_prompts, dict.fromkeys(phase.workload for phase in phases))
    prompts = [prompt for row in itertools.zip_longest(*workloads) for prompt in row if prompt]
    with owning_descendants():
        with fleet_server(Fleet(models=[model])) as server:
            fleet = Endpoint(server.url, model.name)
            runner = FleetClient(server.url).report().models[0].replicas[0].runner
            with progress("Streaming while K changes"):
                streams, drafting = asyncio.run(
                    stream_while_k_changes(fleet, model.speculation, prompts, phases[0].max_tokens)
                )
            ours = [_speed(fleet, scenario, repeats, FleetClient(server.url)) for scenario in scenarios]
        seeded = [stream for stream in streams if stream.seed is not None]
        streams = [stream for stream in streams if stream.seed is None]
        stock = on_its_own_cores(model).model_copy(update={"speculation": None})
        with vllm_server(stock, stock_options(stock) | {"max_logprobs": 1}) as server:
            plain = Endpoint(server.url, model.name)
            with progress("Comparing tokens"):
                own = asyncio.run(stream_again(plain, streams, phases[0].max_tokens))
                tokens, divergences = asyncio.run(compare_streams(plain, streams))
                control = Control(*asyncio.run(compare_streams(plain, own)))
                sampled, resampled = (
                    asyncio.run(sample_again(plain, seeded, phases[0].max_tokens, batch)) for batch in (8, 3)
                )
            theirs = [_speed(plain, scenario, repeats) for scenario in scenarios]
    speeds = [
        Speed(scenario.name, our.tokens_per_s, their.tokens_per_s, our.steps_by_launch, our.steps_by_k)
        for scenario, our, their in zip(scenarios, ours, theirs, strict=True)
    ]
    agreements = agreement(seeded, sampled), agreement(resampled, sampled)
    return Evidence(runner, len(streams), tokens, divergences, control, drafting, speeds, *agreements)


def _speed(endpoint: Endpoint, scenario: Scenario, repeats: int, fleet: FleetClient | None = None) -> Timed:
    """After one run that warms the server and its controller. No run finds its prompts cached."""

    def run(repeat: int) -> float:
        salted = Endpoint(endpoint.url, endpoint.model, {"cache_salt": secrets.token_hex(8)})
        phases = asyncio.run(send(salted, scenario, repeat, tick))
        if failures := [failure for phase in phases for failure in phase.failures]:
            raise UserError(f"a request of {scenario.name} failed: {failures[0]}")
        return tokens_per_s(phases)

    with progress(f"Timing {scenario.name}") as tick:
        run(0)
        launches_before, ks_before = _steps(fleet)
        median = statistics.median(map(run, range(1, 1 + repeats)))
    launches, ks = _steps(fleet)
    return Timed(median, dict(launches - launches_before), dict(ks - ks_before))


def _steps(fleet: FleetClient | None) -> tuple[Counter[str], Counter[int]]:
    replicas = fleet.report().models[0].replicas if fleet else []
    if state := next((replica.speculation for replica in replicas), None):
        return Counter(state.steps_by_launch), Counter(dict(enumerate(state.steps_by_k)))
    return Counter(), Counter()
