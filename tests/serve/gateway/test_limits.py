"""A key's limits, across gateways, and its share of a replica's queue."""

import asyncio
import itertools
import random

import pytest

from configs.schema.keys import Limits
from serve.gateway.teams.quota import FORGET_S, Claim, Quota
from serve.protocol.admission import MAX_OVERCOMMIT, Occupancy
from serve.protocol.frames import Call, Capacity
from tests.serve.gateway.stand_ins import Deployment, WordCounter, clients_of, in_a_loop, key, until

GATEWAYS = ("a1", "a2", "b1")


def fleet(folder, **limits):
    deployment, model = Deployment(*GATEWAYS), WordCounter()
    keys = [key("team", limits=Limits(**limits)), key("free")]
    return deployment, model, clients_of(deployment, model, keys, folder)


def ask(http, prompt="one", name="team", **more):
    return http.post("/v1/completions", json={"prompt": prompt, **more}, headers={"x-api-key": name})


@in_a_loop
async def test_requests_per_minute_hold_across_gateways_with_openais_headers(tmp_path):
    *_, clients = fleet(tmp_path, requests_per_minute=4)
    answers = await asyncio.gather(*(ask(http) for http in clients.values() for _ in range(3)))
    passed, refused = ([each for each in answers if each.status_code == status] for status in (200, 429))
    assert sorted(each.headers["x-ratelimit-remaining-requests"] for each in passed) == list("0123")
    assert len(refused) == 5
    assert refused[0].headers["x-ratelimit-limit-requests"] == "4"
    assert 0 < int(refused[0].headers["retry-after"]) <= 15
    assert "requests_per_minute of 4" in refused[0].json()["error"]["message"]
    other = await ask(clients["a1"], name="free")
    assert (other.status_code, "x-ratelimit-limit-requests" in other.headers) == (200, False)


@in_a_loop
async def test_max_concurrent_holds_across_gateways_and_when_the_one_in_charge_dies(tmp_path):
    deployment, model, clients = fleet(tmp_path, max_concurrent=2)
    in_charge, *others = deployment.gateways["a1"].ranked("team")
    held = [asyncio.create_task(ask(clients[name], "wait")) for name in others]
    await until(lambda: model.open == 2)
    assert [(await ask(http)).status_code for http in clients.values()] == [429] * 3
    deployment.dead.add(in_charge)
    for name in others:
        await clients[name].routes.keep_up()
    assert [(await ask(clients[name])).status_code for name in others] == [429] * 2
    model.may_end.set()
    await asyncio.gather(*held)
    assert [(await ask(clients[name])).status_code for name in others] == [200] * 2


@in_a_loop
async def test_tokens_are_held_back_by_estimate_and_charged_as_used(tmp_path):
    _, model, clients = fleet(tmp_path, tokens_per_minute=600)
    greedy = asyncio.create_task(ask(clients["a1"], "wait", max_tokens=550))
    await until(lambda: model.open)
    assert (await ask(clients["b1"], max_tokens=500)).status_code == 429
    model.may_end.set()
    await greedy
    assert (await ask(clients["b1"], "bad", max_tokens=500)).status_code == 400
    assert (await ask(clients["b1"], max_tokens=500)).status_code == 200


@pytest.mark.parametrize("seed", range(20))
def test_no_span_of_time_gets_more_than_its_allowance_and_one_minutes(seed):
    chance, quota, now_s, granted = random.Random(seed), Quota(Limits(0, 30, 2000), 0), 0.0, []
    for _ in range(400):
        now_s, tokens = now_s + chance.expovariate(1), chance.randint(1, 200)
        grant = quota.answer(Claim(chance.choice(GATEWAYS), 0, 0, tokens), now_s)
        if grant.exceeded and chance.random() < 0.1:
            now_s += grant.retry_s + 1e-6
            grant = quota.answer(Claim("a1", 0, 0, tokens), now_s)
            assert not grant.exceeded
        granted += [] if grant.exceeded else [(now_s, tokens)]
    for first, last in itertools.combinations(range(0, len(granted), 7), 2):
        minutes = 1 + (granted[last][0] - granted[first][0]) / 60
        assert last - first + 1 <= 30 * minutes + 1e-6
        assert sum(tokens for _, tokens in granted[first : last + 1]) <= 2000 * minutes + 1e-6


def test_a_dead_gateways_requests_are_forgotten():
    quota = Quota(Limits(max_concurrent=1), 0)
    quota.answer(Claim("dead", 0, 0, 1), 0)
    refusals = [quota.answer(Claim("alive", 0, 0, 1), at).exceeded for at in (1, FORGET_S + 1)]
    assert refusals == ["max_concurrent", None]


def admitted(occupancy, tenant, is_batch=False):
    call, count = Call("POST", "/", [], b"", sequences=1, tenant=tenant, is_batch=is_batch), 0
    while occupancy.has_room(call, Capacity(12, 3)):
        occupancy.add(call, 1)
        count += 1
    return count


def test_a_key_that_fills_the_queue_leaves_the_others_their_share():
    occupancy = Occupancy()
    assert [admitted(occupancy, tenant) for tenant in "aba"] == [12, 6, 0]
    for tenant in range(50):
        admitted(occupancy, str(tenant))
    assert occupancy.slots == 12 * MAX_OVERCOMMIT


def test_a_batch_key_takes_no_slot_from_an_interactive_one():
    occupancy = Occupancy()
    order = [("nightly", True), ("app", False), ("weekly", True)]
    assert [admitted(occupancy, *each) for each in order] == [12, 12, 0]
