"""Time to first token of a conversation's later turns, with prefix routing and with random routing."""

import asyncio
import random
import statistics
from dataclasses import dataclass, replace

import aiohttp

from cluster.bench.figures import Spread
from cluster.bench.scenario import Phase
from cluster.bench.traffic import Endpoint, ask, session
from cluster.bench.workloads import Conversation, load_prompts
from serve.protocol.endpoint import RANDOM_ROUTING

DOCUMENT_CHARACTERS = 4000
QUESTIONS = ("Summarise these notes.", "Which is the hardest?", "Why is that?", "And the easiest?")


@dataclass(frozen=True)
class Routing:
    ratio: Spread
    routed_s: Spread
    """Each run's mean time to the first token, over all turns but the first."""
    random_s: Spread


async def measure_routing(endpoint: Endpoint, phase: Phase, repeats: int) -> Routing:
    ways = [endpoint, replace(endpoint, headers={RANDOM_ROUTING[0].decode(): RANDOM_ROUTING[1].decode()})]
    seconds: tuple[list[float], list[float]] = [], []
    async with session() as http:
        for repeat in range(repeats):
            for way in (repeat % 2, 1 - repeat % 2):
                documents = [_document(phase, way, repeat, each) for each in range(phase.concurrency or 1)]
                seconds[way].append(await _later_turns_s(http, ways[way], phase, documents))
    ratios = [at_random / routed for routed, at_random in zip(*seconds, strict=True)]
    return Routing(Spread.of(ratios), Spread.of(seconds[0]), Spread.of(seconds[1]))


def _document(phase: Phase, way: int, repeat: int, number: int) -> str:
    """Both kinds of routing get the same notes, under different titles so that they share no prefix."""
    prompts, chance, notes = load_prompts(phase.workload), random.Random(f"{repeat} {number}"), ""
    while len(notes) < DOCUMENT_CHARACTERS:
        notes += f"\n{chance.choice(prompts)[-1]['content']}"
    return f"Notes {way}.{repeat}.{number}{notes[:DOCUMENT_CHARACTERS]}\n\n"


async def _later_turns_s(
    http: aiohttp.ClientSession, endpoint: Endpoint, phase: Phase, documents: list[str]
) -> float:
    conversations: list[Conversation] = [[] for _ in documents]
    waits = []
    for turn, question in enumerate(QUESTIONS):
        for messages, document in zip(conversations, documents, strict=True):
            messages.append({"role": "user", "content": question if turn else document + question})
        answers = await asyncio.gather(*(ask(http, endpoint, phase, each) for each in conversations))
        for messages, answer in zip(conversations, answers, strict=True):
            messages.append({"role": "assistant", "content": answer.text})
        waits += [answer.first_token_s for answer in answers if turn]
    return statistics.mean(waits)
