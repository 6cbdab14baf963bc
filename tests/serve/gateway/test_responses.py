"""Stored responses across gateways, with a stand-in for the replicas."""

import asyncio
import itertools
import json

import pytest

from configs.schema.fleet import Model
from serve.gateway.responses import cache
from serve.gateway.responses.cache import ResponseCache, Stored
from serve.protocol.frames import Frame
from tests.serve.gateway.stand_ins import Deployment, clients_of, in_a_loop, key, until

PATH = "/v1/responses"


class Responder:
    available, tracer = True, None

    def __init__(self):
        self.model, self.inputs, self.open = Model(name="chat", model="a/b"), [], 0
        self._numbers, self.may_end = itertools.count(), asyncio.Event()

    async def request(self, call):
        asked, name = json.loads(call.body), f"resp_{next(self._numbers)}"
        self.inputs.append(asked["input"])
        whole = {"id": name, "status": "completed", "output": [{"role": "assistant", "content": name}]}
        if not asked.get("stream"):
            yield Frame(json.dumps(whole).encode(), status=200, last=True)
            return
        self.open += 1
        try:
            begun = event("created", whole | {"status": "in_progress", "output": []})
            yield Frame(begun, status=200, headers=[(b"content-type", b"text/event-stream")])
            if asked["input"] == "wait":
                await self.may_end.wait()
            yield Frame(event("completed", whole), last=True)
        finally:
            self.open -= 1


def event(kind, response):
    return f"event: response.{kind}\ndata: {json.dumps({'response': response})}\n\n".encode()


def fleet(folder):
    deployment, model = Deployment("a1", "a2", "b1"), Responder()
    clients = clients_of(deployment, model, [key("ours"), key("theirs")], folder)
    for http in clients.values():
        http.headers["x-api-key"] = "ours"
    return deployment, model, clients


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("lost", ["a1", "a2", "b1"])
@in_a_loop
async def test_a_follow_up_has_the_whole_conversation_whichever_gateway_is_lost(tmp_path, stream, lost):
    deployment, model, clients = fleet(tmp_path)
    await clients["a1"].post(PATH, json={"input": "first", "stream": stream})
    deployment.dead.add(lost)
    one, other = (http for name, http in clients.items() if name != lost)
    await one.post(PATH, json={"input": "second", "previous_response_id": "resp_0", "stream": stream})
    await other.post(PATH, json={"input": "third", "previous_response_id": "resp_1"})
    assert [turn["content"] for turn in model.inputs[-1]] == ["first", "resp_0", "second", "resp_1", "third"]
    assert (await one.get(f"{PATH}/resp_2")).json()["previous_response_id"] == "resp_1"


@in_a_loop
async def test_a_response_is_its_keys_alone_and_is_gone_once_deleted_or_if_not_stored(tmp_path):
    *_, clients = fleet(tmp_path)
    await clients["a1"].post(PATH, json={"input": "kept"})
    await clients["a1"].post(PATH, json={"input": "not kept", "store": False})

    async def statuses(name, **headers):
        http, path = clients["b1"], f"{PATH}/{name}"
        answers = [
            await http.get(path, headers=headers),
            await http.post(PATH, json={"input": "a", "previous_response_id": name}, headers=headers),
            await http.post(f"{path}/cancel", headers=headers),
            await http.delete(path, headers=headers),
        ]
        return [each.status_code for each in answers]

    assert await statuses("resp_0", **{"x-api-key": "theirs"}) == await statuses("resp_1") == [404] * 4
    assert await statuses("resp_0") == [200, 200, 400, 200]
    assert await statuses("resp_0") == [404] * 4


@pytest.mark.parametrize("ending", ["completed", "cancelled", "failed"])
@in_a_loop
async def test_a_background_response_is_followed_from_another_gateway(tmp_path, ending):
    deployment, model, clients = fleet(tmp_path)
    http, path = clients["b1"], f"{PATH}/resp_0"
    creating = asyncio.create_task(clients["a1"].post(PATH, json={"input": "wait", "background": True}))
    await until(lambda: model.open)
    answer = await http.get(path)
    while answer.status_code == 404:
        answer = await http.get(path)
    assert (answer.json()["status"], answer.json()["background"]) == ("in_progress", True)
    if ending == "cancelled":
        await http.post(f"{path}/cancel")
        assert not model.open
    elif ending == "failed":
        deployment.dead.add("a1")
    else:
        model.may_end.set()
        rest = await http.get(path, params={"stream": "true", "starting_after": 0})
        assert rest.text.startswith("event: response.completed")
    assert (await http.get(path)).json()["status"] == ending
    model.may_end.set()
    await creating


def test_the_key_that_stores_most_loses_its_oldest_and_nothing_outlives_a_day(monkeypatch):
    stored, kept = Stored(b"x" * 1000, b"[]"), ResponseCache()
    monkeypatch.setattr(cache, "MAX_BYTES", 4 * stored.size)
    kept.put("modest", "0", stored, 0)
    for number in range(10):
        kept.put("greedy", str(number), stored, number)
    assert [number for number in range(10) if kept.get("greedy", str(number))] == [7, 8, 9]
    assert kept.get("modest", "0")
    kept.expire(cache.KEPT_S + 8.5)
    assert [kept.get("modest", "0"), kept.get("greedy", "8"), kept.get("greedy", "9")] == [None, None, stored]
