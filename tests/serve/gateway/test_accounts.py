"""Usage by key and model, and the log of requests, across gateways."""

import asyncio
import random
from datetime import UTC, datetime

import pytest

from serve.gateway import access_log
from serve.gateway.operator.logs import write_log_to
from serve.gateway.teams.archive import Archive
from serve.gateway.teams.ledger import Ledger
from serve.protocol.reports import UsageRow
from tests.serve.gateway.stand_ins import Deployment, WordCounter, clients_of, in_a_loop, key, until

KEYS = [key("ops", rights=("metrics",)), key("app"), key("tuned", models=("french",))]


def fleet(folder, *gateways):
    deployment, model = Deployment(*gateways), WordCounter(adapters=["french"])
    return deployment, model, clients_of(deployment, model, KEYS, folder)


def ask(http, prompt, name="app", model="chat", **headers):
    body = {"prompt": prompt, "model": model}
    return http.post("/v1/completions", json=body, headers={"x-api-key": name, **headers})


async def get(http, path, name="ops", **query):
    return (await http.get(path, params=query, headers={"x-api-key": name})).json()


async def usage(http, name="ops", **query):
    return [tuple(row.values())[1:] for row in (await get(http, "/usage", name, **query))["usage"]]


@in_a_loop
async def test_every_gateway_tells_the_whole_fleets_usage_and_a_key_sees_its_own(tmp_path):
    *_, clients = fleet(tmp_path, "a1", "a2", "b1")
    for http in clients.values():
        await ask(http, "one two")
    await ask(clients["b1"], "un", "tuned", "french")
    whole = [("app", "chat", 3, 30, 12, 6), ("tuned", "french", 1, 10, 4, 1)]
    assert [await usage(http) for http in clients.values()] == [whole] * 3
    assert await usage(clients["a1"], "tuned") == whole[1:]
    assert await usage(clients["a1"], until="2020-01-01") == []
    assert (await get(clients["a1"], "/usage"))["usage"][0]["day"] <= datetime.now(UTC).date().isoformat()
    assert (await get(clients["a1"], "/usage", since="monday"))["error"]["param"] == "since"


@in_a_loop
async def test_a_key_for_an_adapter_does_not_get_its_base(tmp_path):
    *_, clients = fleet(tmp_path, "a1")
    assert (await ask(clients["a1"], "one", "tuned", "chat")).status_code == 404


@in_a_loop
async def test_a_request_that_fails_is_free_and_one_whose_client_leaves_is_not(tmp_path):
    _, model, clients = fleet(tmp_path, "a1")
    for prompt in ("bad", "die"):
        await ask(clients["a1"], prompt)
    leaving = asyncio.create_task(ask(clients["a1"], "wait for me"))
    await until(lambda: model.open)
    leaving.cancel()
    await until(lambda: clients["a1"].routes.log.total == 3 and not model.open)
    assert await usage(clients["a1"]) == [("app", "chat", 1, 10, 4, 3)]


@in_a_loop
async def test_usage_outlives_its_host_and_a_restart_and_counts_once_when_the_host_returns(tmp_path):
    deployment, _, clients = fleet(tmp_path, "a1", "b1")
    await ask(clients["b1"], "one")
    await clients["a1"].routes.accounts.sync()
    deployment.dead.add("b1")
    await ask(clients["a1"], "two three")
    assert await usage(clients["a1"]) == [("app", "chat", 2, 20, 8, 3)]
    *_, restarted = fleet(tmp_path, "a2", "b2", "c1")
    for http in restarted.values():
        assert await usage(http) == [("app", "chat", 2, 20, 8, 3)]


@in_a_loop
async def test_a_ledger_that_cannot_be_written_stops_no_request_and_loses_no_token(tmp_path):
    (tmp_path / "a").touch()
    *_, clients = fleet(tmp_path, "a1")
    assert [(await ask(clients["a1"], "one")).status_code for _ in range(2)] == [200, 200]
    assert "usage cannot be kept in" in (await get(clients["a1"], "/usage"))["error"]["message"]
    (tmp_path / "a").unlink()
    assert await usage(clients["a1"]) == [("app", "chat", 2, 20, 8, 2)]


@pytest.mark.parametrize("seed", range(5))
def test_ledgers_merged_in_any_order_agree_on_the_true_sum(tmp_path, seed):
    chance, ledgers = random.Random(seed), [Ledger(tmp_path / f"{n}.sqlite") for n in range(3)]
    sent, tokens = [], []
    for _ in range(60):
        tokens.append(chance.randrange(100))
        chance.choice(ledgers).add([UsageRow("2026-01-01", "app", "chat", 1, tokens[-1], 0, 0)])
        sent.append(chance.choice(ledgers).changes({}))
        chance.choice(ledgers).merge(chance.choice(sent))
    for changes in [each.changes({}) for each in ledgers]:
        for ledger in ledgers:
            ledger.merge(changes)
    assert [each.totals(False) for each in ledgers] == [
        [UsageRow("", "app", "chat", 60, sum(tokens), 0, 0)]
    ] * 3


@in_a_loop
async def test_the_log_is_followed_across_gateways_with_no_line_twice(tmp_path):
    *_, clients = fleet(tmp_path, "a1", "b1")
    await ask(clients["b1"], "one two", **{"x-request-id": "first"})
    page = await get(clients["a1"], "/logs")
    (line,) = page["requests"]
    assert (line["id"], line["key"], line["prompt_tokens"], line["generated_tokens"]) == (
        "first",
        "app",
        10,
        2,
    )
    for name, http in clients.items():
        await ask(http, "one", **{"x-request-id": name})
    page = await get(clients["b1"], "/logs", after=page["cursor"])
    assert [line["id"] for line in page["requests"]] == ["a1", "b1"]
    assert (await get(clients["a1"], "/logs", after=page["cursor"]))["requests"] == []
    assert (await get(clients["a1"], "/logs", "app"))["error"]["code"] == 403


@in_a_loop
async def test_a_request_is_found_by_its_id_or_its_answers_after_its_gateway_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(access_log.logger, "handlers", [])
    (tmp_path / "b").mkdir()
    write_log_to(tmp_path / "b", "b1")
    *_, clients = fleet(tmp_path, "b1")
    await ask(clients["b1"], "one", **{"x-request-id": "wanted"})
    access_log.logger.handlers[0].close()
    *_, clients = fleet(tmp_path, "a1", "b2")
    found = [await get(clients["a1"], "/logs", id=name) for name in ("wanted", "cmpl-wanted", "want")]
    assert [len(page["requests"]) for page in found] == [1, 1, 0]


def test_an_archive_gives_a_new_host_the_usage_of_those_that_are_gone_once(tmp_path):
    for host in range(3):
        ledger, archive = Ledger(tmp_path / f"{host}.sqlite"), Archive(tmp_path / "archive")
        for _ in range(2):
            ledger.add([UsageRow("2026-01-01", "key", "model", 1, 10, 0, 5)])
            for changes in archive.exchange(ledger.own()):
                ledger.merge(changes)
    assert ledger.totals(this_host_only=False) == [UsageRow("", "key", "model", 6, 60, 0, 30)]
