"""A replica's throughput when it is sent ten times what it can serve, compared with its peak."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from cluster.bench.figures import Percentiles, Spread, tokens_per_s
from cluster.bench.scenario import Phase, Scenario
from cluster.bench.traffic import Endpoint, PhaseRun, send

FACTOR = 10


@dataclass(frozen=True)
class Overload:
    ratio: Spread
    """Throughput under overload, divided by peak throughput."""
    peak_tokens_per_s: Spread
    answered: int
    refused: int
    """Requests that were rejected with `Retry-After`."""
    failed: int
    refused_after_s: Percentiles | None
    memory_bytes: list[int]
    """Before the first flood, and after each."""


def measure_overload(endpoint: Endpoint, phase: Phase, repeats: int, memory: Callable[[], int]) -> Overload:
    """`phase` must fill the batch. A flood lasts as long as `phase` does."""

    def run(repeat: int, **changes: object) -> PhaseRun:
        scenario = Scenario(phase.label, (phase.model_copy(update=changes),))
        return asyncio.run(send(endpoint, scenario, repeat, lambda: None))[0]

    run(0)  # Warms the engine and its cache.
    peaks, floods, memory_bytes = [run(0)], [], [memory()]
    for repeat in range(repeats):
        rate = FACTOR * len(peaks[-1].answers) / peaks[-1].seconds
        floods.append(run(repeat, concurrency=None, rate=rate, requests=FACTOR * phase.requests))
        memory_bytes.append(memory())
        # The same number of answers, so that the final, emptying batch weighs the same in both runs.
        peaks.append(run(repeat, requests=len(floods[-1].answers)))
    peak, flooded = ([tokens_per_s([each]) for each in runs] for runs in (peaks[1:], floods))
    refusals = [seconds for flood in floods for seconds in flood.refused_after_s]
    return Overload(
        Spread.of([ours / best for ours, best in zip(flooded, peak, strict=True)]),
        Spread.of(peak),
        sum(len(flood.answers) for flood in floods),
        len(refusals),
        sum(len(flood.failures) for flood in floods) - len(refusals),
        Percentiles.of(refusals),
        memory_bytes,
    )
