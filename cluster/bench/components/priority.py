"""An interactive key's first tokens while a batch key sends ten times what the replica can serve."""

import asyncio
import contextlib
import itertools
import statistics
import time
from dataclasses import dataclass

from cluster.bench.components.overload import FACTOR
from cluster.bench.figures import Spread, tokens_per_s
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.traffic import Answer, Endpoint, PhaseRun, ask, send, session
from cluster.bench.workloads import load_prompts
from configs.errors import UserError

IDLE_REQUESTS = 6
PAUSE_S = 1.0  # Between an interactive answer and the next question.


@dataclass(frozen=True)
class Priority:
    first_token_ratio: Spread
    """The interactive key's median time to a first token beside the flood, over that on an idle replica."""
    idle_first_token_s: Spread
    throughput_ratio: Spread
    """Both keys' tokens a second, over the peak."""
    interactive_answered: int
    interactive_failed: int
    batch_answered: int
    batch_refused: int


async def measure_priority(interactive: Endpoint, batch: Endpoint, phase: Phase, repeats: int) -> Priority:
    """`phase` must fill the batch. No prompt is found in the cache, in any run."""
    prompts, numbers = load_prompts(phase.workload), itertools.count()
    failures: list[str] = []

    def uncached(endpoint: Endpoint) -> Endpoint:
        return Endpoint(endpoint.url, endpoint.model, {"cache_salt": str(next(numbers))}, endpoint.headers)

    async def run(repeat: int, **changes: object) -> PhaseRun:
        scenario = Scenario(phase.label, (phase.model_copy(update=changes),))
        return (await send(uncached(batch), scenario, repeat, lambda: None))[0]

    async def converse(answers: list[Answer], count: int | None) -> None:
        async with session() as http:
            for prompt in itertools.islice(itertools.cycle(prompts[:IDLE_REQUESTS]), count):
                await asyncio.sleep(PAUSE_S)
                try:
                    answers.append(await ask(http, uncached(interactive), phase, prompt))
                except UserError as error:
                    failures.append(str(error))

    peak, floods, answered = await run(0), [], 0
    idle_s, beside_s, throughputs = [], [], []
    for repeat in range(repeats):
        alone: list[Answer] = []
        beside: list[Answer] = []
        await converse(alone, IDLE_REQUESTS)
        conversing, began = asyncio.create_task(converse(beside, None)), time.perf_counter()
        rate = FACTOR * len(peak.answers) / peak.seconds
        floods.append(await run(repeat, concurrency=None, rate=rate, requests=FACTOR * phase.requests))
        conversing.cancel()
        total = sum(each.tokens for each in (*floods[-1].answers, *beside)) / (time.perf_counter() - began)
        with contextlib.suppress(asyncio.CancelledError):
            await conversing
        if not (alone and beside):
            raise UserError(f"the interactive key got no answer: {failures[:1] or 'raise --requests'}")
        # The same number of answers, so that the final, emptying batch weighs the same in both runs.
        peak = await run(repeat, requests=len(floods[-1].answers) + len(beside))
        throughputs.append(total / tokens_per_s([peak]))
        idle_s.append(statistics.median(each.first_token_s for each in alone))
        beside_s.append(statistics.median(each.first_token_s for each in beside))
        answered += len(beside)
    return Priority(
        Spread.of([slow / idle for slow, idle in zip(beside_s, idle_s, strict=True)]),
        Spread.of(idle_s),
        Spread.of(throughputs),
        answered,
        len(failures),
        sum(len(flood.answers) for flood in floods),
        sum(len(flood.refused_after_s) for flood in floods),
    )
