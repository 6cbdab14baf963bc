"""The requests of a rehearsal. Every contender gets the same texts and the same luck."""

import itertools
import math
import random
from dataclasses import dataclass

STREAMS = (1, 3, 8, 21, 64, 101, 256)
MIXED_STREAMS = (5, 37)  # With a share of seeded requests, and of requests that copy from their prompt.
SHIFTING_STREAMS = (1, 64, 8, 256, 3, 101)
SEEDED_SHARE = REPEATING_SHARE = 0.15
REPEAT_GOES_ON = 0.95

# An hour of a conversation service, from Patel et al., "Splitwise", ISCA 2024 (Azure's trace, CC BY 4.0):
# the requests in each five minutes, and the middle of each tenth of the lengths.
AZURE_ARRIVALS = (1197, 1441, 1566, 1511, 1863, 2176, 2243, 1930, 1679, 1504, 1305, 951)
AZURE_PROMPTS = (181, 372, 396, 414, 984, 1045, 1097, 1189, 1877, 4083)
AZURE_ANSWERS = (41, 67, 85, 96, 113, 151, 217, 395, 411, 451)


@dataclass(frozen=True)
class Job:
    text: list[int]
    """The prompt and then the answer, with some to spare for drafts."""
    luck: list[float]
    """By position: a draft of that token is right if its chance is above this."""
    prompt: int
    answer: int
    workload: int
    is_seeded: bool


def job(rng, prompt, answer, is_mixed):
    kind = rng.random() if is_mixed else 1.0
    text = rng.choices(range(1000, 10**6), k=prompt + answer + 64)
    if SEEDED_SHARE <= kind < SEEDED_SHARE + REPEATING_SHARE:
        distance = prompt // 2
        for position in range(prompt, len(text)):
            if rng.random() < REPEAT_GOES_ON:
                text[position] = text[position - distance]
    luck = [0.0] * prompt + [rng.random() for _ in text[prompt:]]
    return Job(text, luck, prompt, answer, rng.randrange(4), kind < SEEDED_SHARE)


def endless(streams, is_mixed):
    """The first answers are cut short at random, so that the streams do not end together."""
    rng = random.Random(streams)
    for number in itertools.count():
        answer = rng.randint(128, 512)
        yield job(rng, rng.randint(64, 192), rng.randint(8, answer) if number < streams else answer, is_mixed)


def steady_tokens(streams):
    """Enough for about 1% of noise."""
    return round(3000 * math.sqrt(streams))


def azure(requests, mean_per_s, context):
    """Arrival times and jobs: the hour's shape, pressed into this many requests."""
    rng, at_s = random.Random(0), 0.0
    for number in range(requests):
        arrivals = AZURE_ARRIVALS[number * len(AZURE_ARRIVALS) // requests]
        at_s += rng.expovariate(mean_per_s * arrivals * len(AZURE_ARRIVALS) / sum(AZURE_ARRIVALS))
        prompt, answer = rng.choice(AZURE_PROMPTS), rng.choice(AZURE_ANSWERS)
        yield at_s, job(rng, min(prompt, context - answer - 64), answer, is_mixed=True)
