import random

from hypothesis import given, settings
from hypothesis import strategies as st

from autoscale.speculation import Controller, Load, Step
from autoscale.speculation.repeats import LONGEST_MATCH, Repeats


def follow(repeats, tokens):
    return repeats.follow([("r", tokens)]).get("r")


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3]
    repeat = follow(Repeats(), tokens)
    assert (repeat.match, repeat.continuation(tokens, 2)) == (3, [4, 5])


def test_a_short_cycle_is_continued_past_the_end_of_the_text():
    tokens = [7, 8, 7, 8]
    assert follow(Repeats(), tokens).continuation(tokens, 5) == [7, 8, 7, 8, 7]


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
    assert max(repeats.chances[2:4]) < 0.25
    for token in tokens[:200]:
        tokens.append(token)
        follow(repeats, tokens)
    assert repeats.chances[LONGEST_MATCH] > 0.97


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


def repeating(*matches):
    chances = tuple(0.1 if match < 8 else 0.97 for match in range(LONGEST_MATCH + 1))
    names = tuple(map(str, range(len(matches))))
    return Load(len(matches), 0, 100 * len(matches), 0, names, matches=matches, repeat_chances=chances)


def test_a_long_repeat_replaces_the_drafter_and_a_chance_match_does_not():
    controller = trained(2, token_s=0.01)
    plans = [controller.plan(repeating(16, 2)) for _ in range(8)]
    assert all(plan.lengths[0] == 0 for plan in plans)
    assert plans[-1].lengths[1] > 0
    assert (plans[-1].lookup_lengths[16], plans[-1].lookup_lengths[2]) == (7, 0)
    assert controller.plan(repeating(16, 16)).k == 0


def test_a_pin_turns_lookup_off():
    controller = trained(1, token_s=0.01)
    controller.pin(3)
    plan = controller.plan(repeating(16))
    assert (plan.lengths, plan.lookup_lengths) == ((3,), ())


def test_looked_up_tokens_say_nothing_of_the_drafter():
    controller, load = Controller(range(8)), repeating(16)
    for _ in range(40):
        controller.plan(load)
        controller.observe(Step(load, 0, (7,), (7,), 0.2, ("0",), looked_up=frozenset("0")))
    assert controller.explain().acceptance == ()
