"""How keys share a full engine. Order is asserted, and not time, so the machine's speed does not matter."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx
import pytest

from tests.endpoint import Endpoint, eventually
from tests.parity import COMPLETIONS, outcome, text
from tests.serve.failover.cutting import cutting
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

GREEDY = {"temperature": 0, "ignore_eos": True}


def as_key(engine, key):
    http = httpx.Client(base_url=engine.server.url, headers={"x-api-key": key}, timeout=600, trust_env=False)
    return Endpoint(engine.server, engine.model, http)


def assert_passes_a_flood(engine, key, count, tokens):
    """First come, first served, the latecomer would end last."""
    flooder, latecomer = as_key(engine, key), as_key(engine, "neighbours")
    long = [GREEDY | {"prompt": text(seed, 40), "max_tokens": tokens} for seed in range(2)]
    short = GREEDY | {"prompt": text("short", 100), "max_tokens": 4}
    expected = [outcome(flooder, **each)[0] for each in long]
    with ThreadPoolExecutor(count) as pool:
        flood = [pool.submit(outcome, flooder, **long[number % 2]) for number in range(count)]
        wait(flood, return_when=FIRST_COMPLETED)
        beside = outcome(latecomer, **short)[0]
        assert sum(each.done() for each in flood) < 2 * count // 3
    assert [each.result()[0] for each in flood] == expected * (count // 2)
    assert beside == outcome(latecomer, **short)[0]


@pytest.mark.parametrize("key", ["ours", "nightly"])
def test_a_latecomer_passes_another_keys_flood_and_no_answer_changes(engine, key):
    assert_passes_a_flood(engine, key, 48, 80)


@pytest.mark.long
def test_a_batch_key_gives_way_on_v2_with_asynchronous_scheduling(chatty):
    options = chatty["engine"] | {"max_num_seqs": 2, "async_scheduling": True}
    with cutting(chatty | {"engine": options, "env": chatty["env"] | V2_ENV}) as engine:
        assert_passes_a_flood(engine, "nightly", 8, 24)


def test_a_batch_key_gets_drafts_only_while_it_is_alone(engine):
    def accepted(name):
        request = GREEDY | {"prompt": "once upon", "max_tokens": 20}
        as_key(engine, "nightly").http.post(COMPLETIONS, json=request, headers={"x-request-id": name})
        (line,) = eventually(
            lambda: [each for each in engine.http.get("/logs").json()["requests"] if each["id"] == name]
        )
        return line["accepted_tokens"]

    alone = accepted("alone")
    with engine.stream(COMPLETIONS, **GREEDY, prompt="a", max_tokens=250) as interactive:
        next(interactive)
        assert accepted("beside") < alone / 2
