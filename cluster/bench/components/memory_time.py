"""How long the memory of earlier answers takes in a step, with simulated text."""

import random
import time
from dataclasses import dataclass

from autoscale.lookup.offers import LookupPrices
from cluster.bench.components.controller_time import REQUESTS, STEPS
from cluster.bench.figures import Spread

REMEMBERED_TOKENS, ANSWER_TOKENS, TOKENS_PER_STEP = 1_000_000, 300, 3
PHRASES, VOCABULARY, TENANTS = 3000, 100_000, 4
PRICES = LookupPrices(tuple(0.2 * length for length in range(8)))


@dataclass(frozen=True)
class MemoryTime:
    tokens: int
    bytes: int
    step_s: Spread
    """Each run's mean: following every request, pricing its draft, and remembering those that end."""


def measure_memory(repeats: int) -> MemoryTime:
    from autoscale.lookup.memory import Memory  # Numba takes a second to import.

    chance, memory = random.Random(0), Memory()
    phrases = [chance.choices(range(VOCABULARY), k=chance.randint(2, 16)) for _ in range(PHRASES)]
    weights = [1 / rank for rank in range(1, PHRASES + 1)]

    def answer() -> list[int]:
        return [
            token for phrase in chance.choices(phrases, weights, k=ANSWER_TOKENS // 9) for token in phrase
        ]

    while memory.tokens < REMEMBERED_TOKENS:
        memory.remember(str(memory.tokens % TENANTS), [1], answer())
    tokens, names, means = memory.tokens, list(map(str, range(REQUESTS))), []
    texts, places = (
        {name: answer() for name in names},
        {name: chance.randrange(ANSWER_TOKENS) for name in names},
    )
    for _ in range(repeats):
        spent_s = 0.0
        for _ in range(STEPS):
            ended = {name: texts[name] for name in names if places[name] >= len(texts[name])}
            for name in ended:
                texts[name], places[name] = answer(), 0
            new = [texts[name][places[name] : places[name] + TOKENS_PER_STEP] for name in names]
            places = {name: place + TOKENS_PER_STEP for name, place in places.items()}
            began = time.perf_counter()
            for name, text in ended.items():
                memory.forget(name)
                memory.remember(tenant := str(int(name) % TENANTS), [1], text)
                memory.begin(name, tenant, [1])
            memory.follow(names, new)
            memory.offers(PRICES, 0)
            spent_s += time.perf_counter() - began
        means.append(spent_s / STEPS)
    return MemoryTime(tokens, memory.bytes, Spread.of(means))
