"""How long the K controller itself takes in a step, fed by a simulated engine."""

import random
import time
from dataclasses import dataclass, replace

from autoscale.speculation import Controller, DrafterTraits, Load, Step
from cluster.bench.figures import Spread

REQUESTS = 256
WARM_UP_STEPS, STEPS = 300, 2000


@dataclass(frozen=True)
class Batch:
    name: str
    replaced_each_step: int = 0
    hard_share: float = 0.0
    repeating_share: float = 0.0
    by_confidence: bool = False


BATCHES = (
    Batch("steady"),
    Batch("a request replaced every step", 1),
    Batch("the same, half of them hard", 1, 0.5),
    Batch("the same, a tenth repeating", 1, 0.5, 0.1),
    Batch("a request replaced every step, with confidences", 1, by_confidence=True),
)


@dataclass(frozen=True)
class ControllerTime:
    batch: str
    requests: int
    step_s: Spread
    """Each run's mean, for `plan`, `observe` and `forget` together."""


def measure_controller(repeats: int) -> list[ControllerTime]:
    return [
        ControllerTime(batch.name, REQUESTS, Spread.of([_run(batch, seed) for seed in range(repeats)]))
        for batch in BATCHES
    ]


def _run(batch: Batch, seed: int) -> float:
    rng = random.Random(seed)
    controller = Controller(range(8), traits=DrafterTraits(scores_tokens=batch.by_confidence))
    running: dict[str, float] = {}  # Each request's acceptance.
    lengths: dict[str, int] = {}
    lookups = round(batch.repeating_share * REQUESTS)
    spent_s = 0.0
    for number in range(-WARM_UP_STEPS, STEPS):
        ended = list(running)[: batch.replaced_each_step]
        for request in ended:
            del running[request]
        while len(running) < REQUESTS:
            running[f"{rng.getrandbits(64):x}"] = 0.15 if rng.random() < batch.hard_share else 0.85
        requests = tuple(running)
        load = Load(
            REQUESTS, 0, 1000 * REQUESTS, 0, requests, longest_lookup=7 if lookups else 0, lookups=lookups
        )
        verified = tuple(lengths.get(request, 0) for request in requests)
        accepted = tuple(
            next((n for n in range(length) if rng.random() > chance), length)
            for length, chance in zip(verified, running.values(), strict=True)
        )
        seconds = (0.02 + 2e-5 * sum(verified) + 1e-3 * max(verified)) * rng.lognormvariate(0, 0.05)
        step = Step(load, max(verified), verified, accepted, seconds, requests)
        if batch.by_confidence:
            trials = {
                request: [(rng.random(), place < hits) for place in range(min(hits + 1, length))]
                for request, length, hits in zip(requests, verified, accepted, strict=True)
                if length
            }
            step = replace(step, trials=trials, drafting_seconds=1e-3 * max(verified))

        began = time.perf_counter()
        for request in ended:
            controller.forget(request)
        plan = controller.plan(load)
        controller.observe(step)
        if number >= 0:
            spent_s += time.perf_counter() - began
        lengths = dict(zip(requests, plan.lengths, strict=True))
    return spent_s / STEPS
