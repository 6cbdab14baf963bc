"""The gateway's own decisions, with a stand-in for the replicas."""

import json

import pytest
from starlette.testclient import TestClient

from configs.schema.fleet import Model
from configs.schema.keys import Key, digest
from serve.engine.options import VLLM_VERSION
from serve.gateway import limits
from serve.gateway.auth import Keyring
from serve.gateway.limits import MAX_BODY_BYTES
from serve.gateway.request_fields import MODEL_ROUTES
from serve.protocol.endpoint import keys_from_env
from serve.protocol.errors import Refusal
from serve.protocol.frames import Frame
from tests.serve.gateway.stand_ins import routes_of


class Echo:
    available, tracer = True, None

    def __init__(self, name, aliases=()):
        self.model = Model(name=name, aliases=list(aliases), model="a/b", speculation={"method": "ngram"})
        self.calls = []

    async def request(self, call):
        self.calls.append(call)
        if call.path == "/v1/models":
            yield Frame(b'{"data": [{"object": "model"}]}', status=200, last=True)
            return
        yield Frame(self.model.name.encode(), status=200, headers=[(b"content-type", b"text/event-stream")])
        if b"die" in call.body:
            raise Refusal(503, "gone")
        yield Frame(b" " + b" ".join(name for name, _ in call.headers), last=True)


def client(*targets, key=None, models=None, origins=()):
    by_name = {each.model.name: each for each in targets or [Echo("a"), Echo("b")]}
    keys = [Key("default", digest(secret.encode()), models=models) for secret in (key or "").split()]
    app = routes_of(by_name).app(Keyring(keys), allowed_origins=origins)
    return TestClient(app, headers={"content-type": "application/json"})


def listing(item, count):
    return b'{"input": [' + b",".join([item] * count) + b"]}"


def test_requests_go_by_model_name_and_a_lone_model_needs_none():
    assert client().post("/v1/completions", json={"model": "b"}).text.startswith("b ")
    assert client(Echo("a")).post("/tokenize", content=b"\xef\xbb\xbf{}").text.startswith("a ")


@pytest.mark.parametrize(
    "path", [*MODEL_ROUTES, "/v1/models", "/metrics", "/speculation", "/other", "/health/"]
)
@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer wrong"}, {"x-api-key": "é".encode()}])
def test_the_key_guards_every_route(path, headers):
    assert client(key="secret").post(path, json={"model": "a"}, headers=headers).status_code == 401


@pytest.mark.parametrize("headers", [{"authorization": "bearer secret"}, {"x-api-key": "secret"}])
def test_the_key_opens_and_goes_no_further(headers):
    answer = client(key="secret").post("/v1/messages", json={"model": "a"}, headers=headers)
    assert answer.status_code == 200
    assert not set(headers) & set(answer.text.split())


def test_health_waits_for_every_model_and_then_needs_only_one():
    first, second = Echo("a"), Echo("b")
    http, seen = client(first, second, key="secret"), []
    for first.available, second.available in ((True, False), (True, True), (True, False), (False, False)):
        seen.append(http.get("/health").status_code)
    assert seen == [503, 200, 200, 503]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/completions", b"{}", 400, "which `model`"),
        ("POST", "/v1/completions", b'{"model": "c"}', 404, "serves: a, b"),
        ("POST", "/v1/completions", b'{"model": 3}', 400, "$.model"),
        ("POST", "/v1/completions", b'{"model": "\xff"}', 400, "not valid"),
        ("POST", "/v1/completions", b"", 400, "not valid"),
        pytest.param("POST", "/v1/completions", b'{"a":' + b"[" * 100_000, 400, "nested", id="deep"),
        pytest.param("POST", "/v1/completions", b" " * (MAX_BODY_BYTES + 1), 413, "32 MiB", id="large"),
        pytest.param("POST", "/v1/responses", listing(b"{}", 1 << 15), 400, "of 32,768", id="objects"),
        pytest.param("POST", "/detokenize", listing(b"1", 1 + (1 << 20)), 400, "of 1,048,576", id="values"),
        pytest.param(
            "POST", "/tokenize", b"{" + b'"a":1,' * (1 << 17) + b'"b":1}', 400, "of 131,072", id="fields"
        ),
        ("GET", "/v1/completions", b"", 405, "GET /v1/completions"),
        ("POST", "/sleep", b"{}", 404, "/sleep"),
        ("PUT", "/speculation", b'{"model": "a", "k": 8}', 400, "max_k"),
        ("PUT", "/speculation", b'{"model": "a", "k": -1}', 400, "whole number"),
        ("PUT", "/speculation", b'{"model": "a", "k": true}', 400, "$.k"),
        ("PUT", "/speculation", b'{"model": "a"}', 400, "`k`"),
    ],
)
def test_a_bad_request_gets_an_openai_shaped_error(method, path, body, status, cause):
    answer = client().request(method, path, content=body)
    assert (answer.status_code, answer.json()["error"]["code"]) == (status, status)
    assert cause in answer.json()["error"]["message"]


def test_a_stream_whose_replica_dies_ends_with_an_error_event():
    text = client().post("/v1/completions", json={"model": "a", "prompt": "die"}).text
    assert json.loads(text.removeprefix("adata: "))["error"]["message"] == "gone"


@pytest.mark.parametrize("path", MODEL_ROUTES)
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"content-type": "text/plain"}, 400),
        ({"content-type": "text/plain; application/json"}, 400),
        ({"content-type": "application/x-www-form-urlencoded"}, 400),
        ({"content-type": ""}, 400),
        ({"origin": "https://example.org"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://rebound.example:8000", "host": "rebound.example:8000"}, 403),
    ],
)
def test_nothing_that_a_web_page_can_send_reaches_a_model(path, headers, status):
    target = Echo("a")
    assert client(target).post(path, content=b"{}", headers=headers).status_code == status
    assert len(target.calls) == (status == 200)


def test_an_alias_reaches_its_model_and_is_listed():
    http = client(Echo("a", ["old", "org/older"]), Echo("b"))
    assert http.post("/v1/completions", json={"model": "org/older"}).text.startswith("a ")
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["a", "old", "org/older", "b"]
    assert http.get("/v1/models/org/older").json()["id"] == "org/older"


@pytest.mark.parametrize("granted", ["a", "old"])
def test_to_a_key_with_models_the_others_do_not_exist(granted):
    hidden = Echo("hidden")
    http = client(Echo("a", ["old"]), hidden, key="secret", models=(granted, "removed"))
    http.headers["x-api-key"] = "secret"
    for body in ({"model": "a"}, {"model": "old"}, {}):
        assert http.post("/v1/completions", json=body).text.startswith("a ")
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["a", "old"]
    refusals = [http.post(path, json={"model": "hidden"}) for path in MODEL_ROUTES]
    refusals += [http.get("/v1/models/hidden"), http.put("/speculation", json={"model": "hidden", "k": 1})]
    assert {
        (each.status_code, each.json()["error"]["message"].partition("serves: ")[2]) for each in refusals
    } == {(404, "a")}
    assert hidden.calls == []


def test_ping_needs_no_key_and_version_is_vllms():
    http = client(key="secret")
    assert [http.request(method, "/ping").status_code for method in ("GET", "POST")] == [200, 200]
    assert http.get("/version").status_code == 401
    assert http.get("/version", headers={"x-api-key": "secret"}).json()["version"] == VLLM_VERSION


def test_an_allowed_page_gets_its_preflight_without_a_key_and_can_read_a_refusal():
    target, ours = Echo("a"), {"origin": "https://app.example"}
    http = client(target, key="secret", origins=["https://app.example"])
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    answers = [
        http.options("/v1/completions", headers=ours | asking),
        http.post("/v1/completions", json={}, headers=ours),
        http.post("/v1/completions", json={}, headers=ours | {"x-api-key": "secret"}),
    ]
    assert [each.status_code for each in answers] == [200, 401, 200]
    assert {each.headers["access-control-allow-origin"] for each in answers} == {"https://app.example"}
    other = http.post(
        "/v1/completions", json={}, headers={"origin": "https://app.example.org", "x-api-key": "secret"}
    )
    assert (other.status_code, "access-control-allow-origin" in other.headers, len(target.calls)) == (
        403,
        False,
        1,
    )


def test_each_key_is_a_tenant_even_if_two_share_a_name():
    target = Echo("a")
    http, body = client(target, key="first second"), {"prompt": "a long prefix " * 50}
    for key in ("first", "second", "first"):
        http.post("/v1/completions", json=body, headers={"x-api-key": key})
    first, second, again = ((call.tenant, call.prefix) for call in target.calls)
    assert first == again
    assert first[0] != second[0]
    assert set(first[1].marks).isdisjoint(second[1].marks)


def test_a_batch_is_counted_however_its_json_is_spaced():
    target = Echo("a")
    for prompt in ('"a"', "[1, 2, 3]", "[" + " " * 999 + '"a", "b", "c"]', "[" + "\n" * 999 + "[1], [2]]"):
        client(target).post("/v1/completions", content=f'{{"prompt": {prompt}, "n": 2}}')
    assert [call.sequences for call in target.calls] == [2, 2, 6, 4]


def test_a_key_may_have_only_so_many_bytes_in_hand_and_gets_them_back(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_BYTES", 150_000)
    http = client(Echo("a"))
    sizes = (100_000, 100_000, 200_000, 100_000)
    statuses = [http.post("/tokenize", json={"prompt": "a" * size}).status_code for size in sizes]
    assert statuses == [200, 200, 429, 200]


def test_vllms_variable_is_the_key_unless_ours_is_set(monkeypatch):
    monkeypatch.delenv("SPECFLEET_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert [key.sha256 for key in keys_from_env()] == [digest(b"theirs")]
    monkeypatch.setenv("SPECFLEET_API_KEY", "ours")
    assert [key.sha256 for key in keys_from_env()] == [digest(b"ours")]
