"""Measures one endpoint. If it is a fleet, K and acceptance are recorded too."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.bench.figures import Figures, LatencyTarget
from cluster.bench.scenario import Scenario
from cluster.bench.traffic import Endpoint, send
from cluster.common.client import FleetClient
from cluster.common.console import err
from cluster.common.http import request
from cluster.common.urls import with_https_note
from configs.errors import UserError
from serve.protocol.reports import SpeculationState

K_PERIOD_S = 1.0


@dataclass(frozen=True)
class Measurement:
    scenario: str
    figures: Figures
    acceptance: list[float]
    """For each draft position, the accepted tokens divided by the drafted tokens."""
    k_over_time: list[tuple[float, float]]
    """Seconds from the start, and the mean K of the model's replicas."""


def only_model(url: str) -> str:
    try:
        names = [str(card["id"]) for card in json.loads(request("GET", url, "/v1/models"))["data"]]
    except (ConnectionError, ValueError, KeyError, TypeError) as error:
        problem = f"no OpenAI-compatible endpoint answers at {url}: {error}"
        raise UserError(with_https_note(problem, url)) from None
    if len(names) != 1:
        raise UserError(f"{url} serves {len(names)} models ({', '.join(names)}); choose one with --model")
    return names[0]


async def measure(
    endpoint: Endpoint, scenario: Scenario, repeats: int, target: LatencyTarget, on_answer: Callable[[], None]
) -> Measurement:
    before, began = await _states(endpoint), time.perf_counter()
    k_over_time = []

    async def follow_k() -> None:
        while states := (await _states(endpoint)).values():
            k_over_time.append((time.perf_counter() - began, sum(state.k for state in states) / len(states)))
            await asyncio.sleep(K_PERIOD_S)

    following = asyncio.create_task(follow_k())
    try:
        runs = [run for repeat in range(repeats) for run in await send(endpoint, scenario, repeat, on_answer)]
    finally:
        following.cancel()
    if failure := next((failure for run in runs for failure in run.failures), None):
        err.print(f"warning: a request of {scenario.name} failed: {failure}", style="yellow")
    after = await _states(endpoint)
    pairs = [(before[replica], after[replica]) for replica in before.keys() & after.keys()]
    drafted = _growth([(old.drafted_tokens, new.drafted_tokens) for old, new in pairs])
    accepted = _growth([(old.accepted_tokens, new.accepted_tokens) for old, new in pairs])
    acceptance = [hits / drafts for hits, drafts in zip(accepted, drafted, strict=True) if drafts]
    return Measurement(scenario.name, Figures.of(runs, target), acceptance, k_over_time)


async def _states(endpoint: Endpoint) -> dict[str, SpeculationState]:
    """Each replica's state. Empty unless the endpoint is a fleet that speculates for this model."""
    with contextlib.suppress(UserError):
        for model in (await asyncio.to_thread(FleetClient(endpoint.url).report)).models:
            if model.name == endpoint.model:
                return {each.replica: each.speculation for each in model.replicas if each.speculation}
    return {}


def _growth(counts: Sequence[tuple[list[int], list[int]]]) -> list[int]:
    by_replica = [[new - old for old, new in zip(*pair, strict=True)] for pair in counts]
    return [sum(position) for position in zip(*by_replica, strict=True)]
