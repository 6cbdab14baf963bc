"""What a fleet gains from text that it has seen before: in its memory, by learning, or as a prediction."""

import asyncio
import contextlib
import itertools
import math
import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cluster.bench.figures import Spread
from cluster.bench.scenario import Phase
from cluster.bench.servers import ServerProcess, fleet_server
from cluster.bench.traffic import Answer, Endpoint, ask, session
from cluster.bench.workloads import Conversation, load_prompts
from cluster.common import learning
from cluster.common.client import FleetClient
from cluster.common.console import err
from configs.errors import UserError
from configs.schema.fleet import Fleet, Model

EARLIER_AT_ONCE = 16
WRONG_SHARE, WORDS_PER_EDIT = 0.1, 3


@dataclass(frozen=True)
class Reuse:
    work: str
    helped_by: str
    tokens_per_s: float
    ratio: Spread
    """Over the same requests without that help, for each pair of runs."""


def measure_reuse(
    model: Model, earlier: Sequence[str], phases: Sequence[Phase], repeats: int
) -> Iterator[Reuse]:
    """No prompt is timed that the fleet has seen, so each round of timing takes the workloads' next ones."""
    speculation = model.speculation
    if not (speculation and (speculation.memory or speculation.learn)):
        raise UserError("--earlier needs a model with `memory` or `learn` under `speculation`")
    rounds = speculation.memory + bool(speculation.learn)
    timed = {phase: _first_prompts(phase, 1 + rounds * repeats * phase.requests) for phase in phases}
    unseen = [prompt for prompts in timed.values() for prompt in prompts]
    before = [prompt for workload in earlier for prompt in load_prompts(workload) if prompt not in unseen]
    plain = model.model_copy(
        update={"speculation": speculation.model_copy(update={"memory": False, "learn": None})}
    )
    with fleet_server(Fleet(models=[model])) as ours, contextlib.ExitStack() as stack:
        err.print(f"Serving {len(before):,} earlier prompts ...")
        _answers(
            Endpoint(ours.url, model.name),
            phases[0].model_copy(update={"concurrency": EARLIER_AT_ONCE}),
            before,
        )
        with ours.frozen():
            rival = stack.enter_context(fleet_server(Fleet(models=[plain])))

        def compare(helped_by: str) -> Iterator[Reuse]:
            for phase, prompts in timed.items():
                for server in (ours, rival):  # Each caches a system prompt.
                    _answers(
                        Endpoint(server.url, model.name),
                        phase.model_copy(update={"max_tokens": 4}),
                        prompts[:1],
                    )
                speeds = []
                for repeat in range(repeats):
                    batch = [prompts.pop() for _ in range(phase.requests)]
                    order = [(ours, rival), (rival, ours)][:: -1 if repeat % 2 else 1]
                    speed = {
                        server.url: _speed(server, other, model, phase, batch) for server, other in order
                    }
                    speeds.append((speed[ours.url], speed[rival.url]))
                yield _compared(phase, helped_by, speeds)

        if speculation.memory:
            yield from compare("memory")
        if speculation.learn:
            with rival.frozen():
                last = learning.run_round(FleetClient(ours.url), model.name).rounds[-1]
            if last.outcome != "promoted" or not last.held_out:
                raise UserError(f"the round of learning was {last.outcome}: {last.note}")
            change = "acceptance {:.1%} to {:.1%}".format(*last.held_out)
            yield from compare(f"{'memory and ' * speculation.memory}learning ({change})")


def measure_prediction(model: Model, phase: Phase, repeats: int) -> Iterator[Reuse]:
    """A prediction is the target's own answer with a tenth of its words replaced, or another answer."""
    prompts, salts = _first_prompts(phase, max(repeats, 2)), itertools.count()
    with fleet_server(Fleet(models=[model])) as server:

        def answer(prompt: Conversation, prediction: str = "") -> Answer:
            extra: dict[str, object] = {"cache_salt": str(next(salts))}  # It shares no prefix and no memory.
            if prediction:
                extra["prediction"] = {"type": "content", "content": prediction}
            return _answers(Endpoint(server.url, model.name, extra), phase, [prompt])[0]

        texts = [answer(prompt).text for prompt in prompts]
        speeds = []
        for repeat in range(repeats):
            predictions = ["", _edited(texts[repeat], random.Random(repeat)), texts[repeat - 1]]
            order = [0, 1, 2][:: -1 if repeat % 2 else 1]
            answers = {place: answer(prompts[repeat], predictions[place]) for place in order}
            speeds.append([answers[place].tokens / answers[place].total_s for place in range(3)])
    for place, name in ((1, f"a prediction that is {1 - WRONG_SHARE:.0%} right"), (2, "a wrong prediction")):
        yield _compared(phase, name, [(each[place], each[0]) for each in speeds])


def _first_prompts(phase: Phase, count: int) -> list[Conversation]:
    if len(prompts := load_prompts(phase.workload)) < count:
        raise UserError(
            f"{phase.workload} has {len(prompts)} prompts, and {count} are needed; lower --repeats"
        )
    return prompts[:count]


def _edited(text: str, chance: random.Random) -> str:
    words = re.findall(r"\s*\S+", text)
    places = range(0, len(words) - WORDS_PER_EDIT + 1, WORDS_PER_EDIT)
    for start in chance.sample(places, min(math.ceil(WRONG_SHARE * len(places)), len(places))):
        words[start : start + WORDS_PER_EDIT] = [" other"] * WORDS_PER_EDIT
    return "".join(words)


def _answers(endpoint: Endpoint, phase: Phase, prompts: Sequence[Conversation]) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        slots = asyncio.Semaphore(phase.concurrency or 1)
        async with session() as http:

            async def in_turn(prompt: Conversation) -> Answer:
                async with slots:
                    return await ask(http, endpoint, phase, prompt)

            return await asyncio.gather(*map(in_turn, prompts))

    return asyncio.run(ask_all())


def _speed(
    server: ServerProcess, idle: ServerProcess, model: Model, phase: Phase, prompts: Sequence[Conversation]
) -> float:
    with idle.frozen():
        began = time.perf_counter()
        tokens = sum(each.tokens for each in _answers(Endpoint(server.url, model.name), phase, prompts))
        return tokens / (time.perf_counter() - began)


def _compared(phase: Phase, helped_by: str, speeds: Sequence[tuple[float, float]]) -> Reuse:
    ratio = Spread.of([ours / plain for ours, plain in speeds])
    err.print(f"{phase.label}, with {helped_by}: {ratio:.2f}")
    return Reuse(phase.label, helped_by, Spread.of([ours for ours, _ in speeds]).median, ratio)
