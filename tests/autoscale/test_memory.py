"""Drafts from earlier answers, and from a prediction."""

import random

import pytest

from autoscale.lookup.memory import SEARCHES_PER_STEP, Memory
from autoscale.lookup.offers import LookupPrices
from autoscale.lookup.prediction import Prediction, Predictions

PROMPT = [1, 2, 3, 4, 5]
PRICES = LookupPrices(tuple(0.1 * length for length in range(8)))


def guessed(memory, tenant, text, length=3):
    memory.begin("request", tenant, text[:-1])
    memory.follow(["unknown", "request"], [[9], text[-1:]])
    tokens = memory.continuation("request", length) if memory.guessing else None
    memory.forget("request")
    return tokens


def test_the_commonest_continuation_wins_over_the_latest():
    memory = Memory(1024)
    for answer in ([10, 11, 12], [10, 11, 13], [10, 11, 12], [20, 21, 22]):
        memory.remember("ours", PROMPT, answer)
    assert guessed(memory, "ours", PROMPT) == [10, 11, 12]
    assert guessed(memory, "ours", [*PROMPT, 20], 2) == [21, 22]


def test_a_long_match_outvotes_several_short_ones():
    memory = Memory(1024)
    for opening, end in ((range(50, 60), 7), (range(60, 70), 8), (range(70, 80), 8)):
        memory.remember("ours", [*opening, *PROMPT], [end])
    assert guessed(memory, "ours", [*range(50, 60), *PROMPT], 1) == [7]


@pytest.mark.parametrize("seed", range(5))
def test_only_a_tenants_own_answers_draft_for_it_and_never_a_prompt_however_the_ring_wraps(seed):
    """Tenants share the tokens 0 to 2, so that their texts match everywhere."""
    chance, memory, drafted = random.Random(seed), Memory(256), set()
    for _ in range(300):
        tenant = chance.randrange(1, 4)
        prompt = chance.choices([0, 1, 2, 99], k=chance.randint(1, 40))
        answer = chance.choices([0, 1, 2, 10 * tenant], k=chance.randint(1, 300 if seed == 0 else 20))
        tokens = set(guessed(memory, str(tenant), [*prompt, *answer[:1]], 48) or ())
        assert tokens <= {0, 1, 2, 10 * tenant}
        drafted |= tokens
        memory.remember(str(tenant), prompt, answer)
    assert drafted == {0, 1, 2, 10, 20, 30}


def test_the_oldest_answers_are_evicted_and_a_new_replica_gets_the_rest():
    memory, copy = Memory(256), Memory(256)
    size = memory.bytes
    for number in range(100, 200):
        memory.remember("ours", [number] * 4, [number + 100, 7, 8])
    copy.adopt(memory.snapshot())
    assert (memory.tokens, memory.bytes) == (256, size)
    for each in (memory, copy):
        assert [guessed(each, "ours", [number] * 4) for number in (100, 180, 199)] == [
            None,
            [280, 7, 8],
            [299, 7, 8],
        ]


def test_a_large_batch_takes_turns_and_each_request_keeps_its_draft_while_it_holds():
    memory, answer, names = Memory(1024), list(range(100, 200)), list(map(str, range(3 * SEARCHES_PER_STEP)))
    for _ in range(4):
        memory.remember("ours", PROMPT, answer)
    for name in names:
        memory.begin(name, "ours", PROMPT)
    offered = []
    for token in answer[:3]:
        memory.follow(names, [[token]] * len(names))
        offered.append(len(memory.offers(PRICES, 0)))
    assert offered == [SEARCHES_PER_STEP * turn for turn in (1, 2, 3)]
    assert {tuple(memory.continuation(name, 2)) for name in names} == {(103, 104)}


def test_guesses_that_keep_failing_are_no_longer_offered():
    chance, memory, offers = random.Random(0), Memory(1 << 14), 0
    memory.remember("ours", PROMPT, chance.choices(range(40), k=10_000))
    memory.begin("request", "ours", PROMPT)
    for step in range(2000):
        memory.follow(["request"], [[chance.randrange(40)]])
        offers += step >= 1000 and len(memory.offers(PRICES, 0))
    assert offers < 50


def missed(prediction, answer):
    follower = Prediction(prediction)
    return sum(not follower.read(token) for token in answer), follower.accepted


TEXT = list(range(100, 400))


@pytest.mark.parametrize(
    ("answer", "misses", "accepted"),
    [
        (TEXT, 0, 300),
        ([*TEXT[:50], 1, *TEXT[51:]], 1, 299),
        ([*TEXT[:50], 1, 2, 3, 4, 5, *TEXT[50:]], 6, 300),
        ([*TEXT[:50], *TEXT[90:]], 2, 260),
        ([*TEXT[200:], *TEXT[:200]], 6, 300),
        ([1, 2, 3, *TEXT], 4, 300),
        (list(range(50)), 50, 0),
    ],
    ids=["equal", "replaced", "inserted", "deleted", "moved", "preamble", "unrelated"],
)
def test_a_prediction_finds_its_place_again_after_an_edit(answer, misses, accepted):
    assert missed(TEXT, answer) == (misses, accepted)


def test_of_equal_lines_a_prediction_goes_on_with_the_nearest():
    line = [1, 2, 3, 4, 5, 6]
    text = [token for number in range(10, 20) for token in (*line, number)]
    assert missed(text, [*text[:35], 7, 8, 9, *text[35:]])[0] == 4


@pytest.mark.parametrize("seed", range(10))
def test_a_prediction_offers_nothing_past_its_end_and_counts_no_token_twice(seed):
    chance, predictions, answer = random.Random(seed), Predictions(), []
    text = chance.choices(range(4), k=chance.randint(1, 30))
    follower = predictions.by_request["request"] = Prediction(text)
    for _ in range(100):
        answer += chance.choices(range(4), k=2)
        predictions.follow("request", answer)
        if offer := predictions.offers(PRICES, 0).get("request"):
            assert (
                predictions.continuation("request", offer.length)
                == text[len(text) - follower.left :][: offer.length]
            )
        assert follower.accepted <= min(len(text), len(answer))
