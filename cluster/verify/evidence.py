"""Running the fleet and then plain vLLM. A large model fills its GPUs, so they never run together."""

import asyncio
import itertools
import secrets
import statistics
from collections.abc import Sequence

from cluster.bench.comparison.rivals import on_its_own_cores
from cluster.bench.figures import tokens_per_s
from cluster.bench.scenario import Scenario
from cluster.bench.servers import fleet_server, vllm_server
from cluster.bench.traffic import Endpoint, send
from cluster.bench.workloads import load_prompts
from cluster.common.client import FleetClient
from cluster.common.console import progress
from cluster.common.processes import owning_descendants
from cluster.verify.parity import compare_streams, stream_again, stream_while_k_changes
from cluster.verify.verdict import Control, Evidence, Speed
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model
from serve.engine.options import stock_options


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
            ours = [_speed(fleet, scenario, repeats) for scenario in scenarios]
        stock = on_its_own_cores(model).model_copy(update={"speculation": None})
        with vllm_server(stock, stock_options(stock) | {"max_logprobs": 1}) as server:
            plain = Endpoint(server.url, model.name)
            with progress("Comparing tokens"):
                own = asyncio.run(stream_again(plain, streams, phases[0].max_tokens))
                tokens, divergences = asyncio.run(compare_streams(plain, streams))
                control = Control(*asyncio.run(compare_streams(plain, own)))
            theirs = [_speed(plain, scenario, repeats) for scenario in scenarios]
    speeds = list(map(Speed, (scenario.name for scenario in scenarios), ours, theirs))
    return Evidence(runner, len(streams), tokens, divergences, control, drafting, speeds)


def _speed(endpoint: Endpoint, scenario: Scenario, repeats: int) -> float:
    """The median, after one run that warms the server up. No run finds its prompts in the prefix cache."""
    speeds = []
    with progress(f"Timing {scenario.name}") as tick:
        for repeat in range(1 + repeats):
            salted = Endpoint(endpoint.url, endpoint.model, {"cache_salt": secrets.token_hex(8)})
            run = asyncio.run(send(salted, scenario, repeat, tick))
            if failures := [failure for phase in run for failure in phase.failures]:
                raise UserError(f"a request of {scenario.name} failed: {failures[0]}")
            speeds.append(tokens_per_s(run))
    return statistics.median(speeds[1:])
