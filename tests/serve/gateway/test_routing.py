"""Which replica a request goes to, from its JSON."""

import json
from collections import Counter

import msgspec

from autoscale.routing import RETURNING_SLACK, Router
from serve.gateway.request_fields import RequestFields
from tests.parity import text

IDLE = dict.fromkeys("abcd", 0)


def prefix(*turns, system=""):
    messages = [{"role": "system", "content": system}]
    messages += [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return msgspec.json.decode(json.dumps({"messages": messages}), type=RequestFields).prefix("")


def send(router, loads, *turns, system=""):
    replica = router.choose(prefix(*turns, system=system), loads)
    router.record(prefix(*turns, system=system), replica)
    return replica


def test_a_conversation_returns_to_its_cache_though_load_first_put_it_elsewhere():
    router = Router()
    for number in range(40):
        home, opening = "abcd"[number % 4], text(number, 900)
        assert send(router, dict.fromkeys(IDLE, 5) | {home: 0}, opening) == home
        assert send(router, IDLE | {home: 3}, opening, "yes", "why?") == home


def test_gateways_that_share_nothing_agree_on_a_conversation():
    homes = [send(Router(), IDLE, text(number, 300)) for number in range(60)]
    assert homes == [send(Router(), IDLE, text(number, 300), "yes", "why?") for number in range(60)]
    assert set(homes) == set(IDLE)


def test_a_shared_system_prompt_makes_no_hot_spot():
    router, loads = Router(), Counter(IDLE)
    for number in range(40):
        loads[send(router, loads, text(number, 30), system=text(0, 4000))] += 1
    assert max(loads.values()) - min(loads.values()) <= 3


def test_a_conversation_leaves_a_replica_that_is_much_the_busier_or_gone():
    router = Router()
    home = send(router, IDLE, text(0, 900))
    later = prefix(text(0, 900), "yes", "why?")
    assert router.choose(later, IDLE | {home: RETURNING_SLACK + 1}) != home
    assert router.choose(later, {"y": 0, "z": 0}) in "yz"
