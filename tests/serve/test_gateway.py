"""The gateway's own decisions, with a stand-in for the replicas."""

import json

import pytest
from starlette.testclient import TestClient

from configs.fleet import Model
from serve.errors import Refusal
from serve.frames import Frame
from serve.gateway.guard import MAX_BODY_BYTES
from serve.gateway.routes import MODEL_ROUTES, build_app


class Echo:
    available = True

    def __init__(self, name):
        self.model = Model(name=name, model="a/b", speculation={"method": "ngram"})

    async def respond(self, call):
        yield Frame(self.model.name.encode(), status=200)
        if b"die" in call.body:
            raise Refusal(503, "gone")
        yield Frame(b" " + b" ".join(name for name, _ in call.headers), last=True)


def client(*targets, key=None):
    return TestClient(build_app(targets or [Echo("a"), Echo("b")], key))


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
