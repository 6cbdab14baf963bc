import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.lookup.offers import LONGEST_MATCH, LookupPrices, MatchChances
from autoscale.lookup.repeats import Repeats
from autoscale.speculation import Controller, Load, Step


def follow(repeats, tokens):
    repeats.follow([("r", tokens)])
    return repeats.repeating.get("r")


def test_the_longest_match_wins_over_the_latest():
    repeat = follow(repeats := Repeats(), [1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3])
    assert (repeat.match, repeats.continuation("r", 2)) == (3, [4, 5])


def test_a_short_cycle_is_continued_past_the_end_of_the_text():
    follow(repeats := Repeats(), [7, 8, 7, 8])
    assert repeats.continuation("r", 5) == [7, 8, 7, 8, 7]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=4), max_size=30))
def test_a_reported_match_is_real(steps):
    repeats, tokens = Repeats(), []
    for step in steps:
        tokens += step
        if repeat := follow(repeats, tokens):
            assert 0 < repeat.distance <= len(tokens) - repeat.match
            assert tokens[-repeat.match :] == tokens[: -repeat.distance][-repeat.match :]


def test_chances_follow_the_text():
    rng, repeats, tokens = random.Random(0), Repeats(), []
    for _ in range(2000):
        tokens.append(rng.randrange(10))
        follow(repeats, tokens)
    assert max(repeats.by_match.chances[2:4]) < 0.25
    for token in tokens[:200]:
        tokens.append(token)
        follow(repeats, tokens)
    assert repeats.by_match.chances[LONGEST_MATCH] > 0.97


def trained(requests, token_s):
    """A controller after 200 steps of a simulated engine."""
    controller, rng, verified = Controller(range(8)), random.Random(0), 0
    load = Load(requests, 0, 100 * requests, 0)
    for _ in range(200):
        k = controller.choose(load)
        accepted = tuple(min(verified, int(rng.expovariate(0.3))) for _ in range(requests))
        seconds = 0.1 + token_s * requests * (1 + verified) + 0.02 * k
        controller.observe(Step(load, k, (verified,) * requests, accepted, seconds))
        verified = k
    return controller


def repeating(requests, longest=7):
    names = tuple(map(str, range(requests)))
    return Load(requests, 0, 100 * requests, 0, names, longest_lookup=longest, lookups=requests)


@pytest.mark.parametrize("longest", [7, 32])
def test_a_long_repeat_beats_the_drafter_and_a_chance_match_does_not(longest):
    controller, by_match = trained(2, token_s=0.01), MatchChances()
    by_match.chances = [0.1 if match < 8 else 0.99 for match in range(LONGEST_MATCH + 1)]
    prices = [controller.plan(repeating(2, longest)) for _ in range(8)][-1].lookup_prices
    offers = by_match.offers(prices)
    assert (offers[16].length, offers[2].length) == (longest, 0)
    assert offers[16].worth > prices.threshold > 0


def test_a_pin_turns_lookup_off():
    controller = trained(1, token_s=0.01)
    controller.pin(3)
    plan = controller.plan(repeating(1))
    assert (plan.lengths, plan.lookup_prices) == ((3,), LookupPrices())


def test_looked_up_tokens_say_nothing_of_the_drafter():
    controller, load = Controller(range(8)), repeating(1)
    for _ in range(40):
        controller.plan(load)
        controller.observe(Step(load, 0, (7,), (7,), 0.2, ("0",), looked_up=frozenset("0")))
    assert controller.explain().acceptance == ()
