"""The pool's decisions, with a simulated drafter and a clock that the test moves."""

import random
from dataclasses import replace

import pytest

from autoscale.speculation.marginal import MarginalCosts
from serve.link.wire import DraftQuery, LinkError
from serve.pool.batcher import IDLE_S, MAX_REQUESTS_PER_TARGET, Batcher
from serve.protocol.drafts import Job
from serve.protocol.reports import PoolLoad, PoolReport
from serve.replica.pool_selector import PoolSelector
from tests.serve.pool.simulated import CAPACITY, VOCABULARY, Drafter, continuation, guess_after

FREE = MarginalCosts.free()


class SimulatedPool:
    def __init__(self, pass_s=0.0, **changes):
        self.now, self.answers, self.sent = 0.0, {}, {}
        self.drafter = Drafter(CAPACITY._replace(**changes))

        def run(work):
            self.now += pass_s
            return self.drafter(work)

        self.batcher = Batcher(self.drafter.capacity, run, self.answers.__setitem__, lambda: self.now)

    def send(self, texts, length=4, target="t", ended=(), costs=FREE, wait_s=1.0):
        jobs = []
        for request, text in texts.items():
            start, self.sent[target, request] = self.sent.get((target, request), 0), len(text)
            jobs.append(Job(request, start, text[start:], length))
        self.batcher.add_query(target, DraftQuery(jobs, list(ended), costs, wait_s))

    def answer(self, target="t"):
        for _ in range(1000):
            if target in self.answers:
                break
            assert self.batcher.step()
        return self.answers.pop(target)

    def ask(self, texts, target="t", **options):
        self.send(texts, target=target, **options)
        return {draft.request: draft.tokens for draft in self.answer(target).drafts}

    def idle(self, passes=1000):
        for _ in range(passes):
            if not self.batcher.step():
                return
        assert passes < 1000, "it never rests"


@pytest.mark.parametrize("blocks", [200, 30])
@pytest.mark.parametrize("seed", range(12))
def test_whatever_was_prepared_a_draft_is_the_drafters_own_continuation(seed, blocks):
    rng, pool = random.Random(seed), SimulatedPool(blocks=blocks)
    texts = {target: {} for target in "ab"}
    costs, drafted = rng.choice([FREE, replace(FREE, verifying=0.2)]), 0
    for step in range(60):
        target = rng.choice("ab")
        running = texts[target]
        ended = [request for request, text in running.items() if len(text) > 60 or rng.random() < 0.05]
        for request in ended:
            del running[request]
        if len(running) < 3:
            running[str(step)] = rng.choices(range(VOCABULARY), k=rng.randint(1, 30))
        for request, tokens in pool.ask(running, target, ended=ended, costs=costs).items():
            text = running[request]
            assert tokens == continuation(text, len(tokens))
            drafted += len(tokens)
            text += tokens[: rng.randint(0, len(tokens))]
            text.append(rng.choice([*guess_after(text).tokens, rng.randrange(VOCABULARY)]))
        pool.now += rng.choice([0, 0, 0, 2 * IDLE_S])
        pool.idle(rng.choice([0, 1, 3, 1000]))
    assert drafted > 100
    for target in texts:
        pool.batcher.remove_target(target)
    assert (pool.batcher.requests, pool.batcher.kv_use) == (0, 0)


@pytest.mark.parametrize(("accepted", "rank"), [(4, 0), (0, 1)])
def test_a_likely_outcome_is_answered_without_a_pass(accepted, rank):
    pool, text = SimulatedPool(), [1, 2, 3, 4, 5]
    text += pool.ask({"r": text})["r"][:accepted]
    text.append(guess_after(text).tokens[rank])
    pool.idle()
    passes = pool.batcher.passes
    pool.send({"r": text})
    answer = pool.answer()
    assert (answer.prepared, pool.batcher.passes) == (1, passes)
    assert answer.drafts[0].tokens == continuation(text, 4)


def test_a_step_reads_only_what_changed():
    pool, text = SimulatedPool(), list(range(20))
    text += [*pool.ask({"r": text})["r"][:2], 49]
    pool.drafter.passes.clear()
    pool.ask({"r": text})
    assert [[len(row.tokens) for row in work.rows] for work in pool.drafter.passes] == [[1]] * 4


def test_targets_that_wait_together_share_their_passes():
    pool = SimulatedPool()
    for target in "ab":
        pool.send({"r": [1, 2, ord(target) % VOCABULARY]}, target=target)
    assert [len(pool.answer(target).drafts[0].tokens) for target in "ab"] == [4, 4]
    assert pool.batcher.passes == 4


def test_a_long_prompt_delays_no_other_draft_and_is_read_meanwhile():
    pool, texts = SimulatedPool(), {"long": [7] * 200, "short": [1, 2]}
    assert {request: len(tokens) for request, tokens in pool.ask(texts).items()} == {"long": 0, "short": 4}
    pool.idle()
    texts["long"].append(3)
    assert pool.ask({"long": texts["long"]})["long"] == continuation(texts["long"], 4)


def test_a_long_prompt_is_read_although_a_target_is_always_waiting():
    pool, texts = SimulatedPool(), {"long": [7] * 100, "short": [1]}
    for _ in range(20):
        drafts = pool.ask(texts)
        texts = {request: [*text, 49] for request, text in texts.items()}
    assert len(drafts["long"]) == 4


def test_requests_that_outgrow_the_cache_together_do_not_all_stall():
    pool, texts = SimulatedPool(blocks=21), {str(n): [n] * 10 for n in range(4)}
    for _ in range(25):
        assert any(pool.ask(texts).values())
        texts = {request: [*text, 49] for request, text in texts.items()}


def test_a_slow_pool_sends_what_it_has_before_the_deadline():
    pool = SimulatedPool(pass_s=0.1)
    pool.ask({"warm": [1]}, length=20, wait_s=10)
    began = pool.now
    assert 0 < len(pool.ask({"r": [1, 2]}, length=20, wait_s=0.5)["r"]) < 20
    assert pool.now - began < 0.5


def test_a_full_pool_answers_without_drafts_until_an_idle_request_gives_way():
    pool = SimulatedPool(blocks=7)
    assert pool.ask({"old": [1] * 16})["old"]
    assert pool.ask({"new": [2] * 16}, "other") == {"new": []}
    pool.now += 2 * IDLE_S
    assert pool.ask({"new": [2] * 17}, "other")["new"] == continuation([2] * 17, 4)


def test_a_head_reads_accepted_tokens_again_with_the_targets_states_and_never_runs_ahead():
    pool, seen = SimulatedPool(state_bytes=1), []
    for tokens, states in ([1, 2, 3], b"abc"), (None, b"de"):
        tokens = tokens or [guess_after(seen).tokens[0], 9]
        pool.batcher.add_query("t", DraftQuery([Job("r", len(seen), tokens, 2, states)], [], FREE, 1.0))
        seen += zip(tokens, states, strict=True)
        first = guess_after(seen).tokens[0]
        assert pool.answer().drafts[0].tokens == [first, guess_after([*seen, (first, 0xFF)]).tokens[0]]
        assert not pool.batcher.step()


@pytest.mark.parametrize(
    ("jobs", "cause"),
    [
        ([Job("r", 3, [1], 1)], "does not go on"),
        ([Job("r", 0, [1], 1), Job("r", 2, [1], 1)], "does not go on"),
        ([Job(str(n), 0, [1], 0) for n in range(MAX_REQUESTS_PER_TARGET + 1)], "4096 requests"),
    ],
)
def test_a_target_that_has_lost_count_is_refused(jobs, cause):
    with pytest.raises(LinkError, match=cause):
        SimulatedPool().batcher.add_query("t", DraftQuery(jobs, [], FREE, 0.0))


@pytest.mark.parametrize(("unreachable", "spread"), [("", [4, 4, 4]), ("c", [6, 6, 0])])
def test_targets_spread_over_the_replicas_that_they_can_reach(unreachable, spread):
    choices = [PoolSelector(random.Random(seed)) for seed in range(12)]

    def counts():
        return [sum(each.current == name != unreachable for each in choices) for name in "abc"]

    for now in range(40):
        seen = [
            PoolReport(name, PoolLoad("", 0, n, 0, 0, 0, 0, 0))
            for name, n in zip("abc", counts(), strict=True)
        ]
        for choice in choices:
            if choice.current == unreachable:
                choice.link_failed(now)
            choice.move(seen if now else seen[:1], now)
    assert counts() == spread


def test_a_target_returns_to_the_only_replica_although_its_link_failed():
    choice, only = PoolSelector(random.Random(0)), [PoolReport("a", PoolLoad("", 0, 0, 0, 0, 0, 0, 0))]
    assert [choice.move(seen, 0) for seen in ([], only, [], only)] == [None, only[0], None, None]
    choice.link_failed(1)
    assert choice.move(only, 2) == only[0]
