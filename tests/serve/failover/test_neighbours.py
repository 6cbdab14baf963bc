"""What one key's requests can do to another's, with the real gateway and a real engine."""

import contextlib
import itertools
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from cluster.bench.components.hostile import CHAT, COMPLETIONS, MESSAGES, RESPONSES, hostile_requests
from tests.endpoint import Endpoint, eventually
from tests.models import TINY_CONTEXT
from tests.parity import text
from tests.serve.failover.test_bad_requests import ROUTES
from tests.serve.failover.traffic import essence

pytestmark = pytest.mark.engine

SHORT = COMPLETIONS, {"prompt": "once upon", "max_tokens": 8, "temperature": 0, "stream": True}
SHORT[1]["stream_options"] = {"include_usage": True}
HUGE_REGEX = {"regex": "(.{0,9}a?b)" * 200_000}
ALWAYS = {(RESPONSES, "empty objects"), (RESPONSES, "32 MiB of objects"), (CHAT, "a bad last message")}


@pytest.fixture(scope="module")
def neighbour(engine):
    with httpx.Client(base_url=engine.server.url, headers={"x-api-key": "neighbours"}, timeout=600) as http:
        yield Endpoint(engine.server, engine.model, http)


@contextlib.contextmanager
def watched_by(neighbour):
    """Its every stream must be the undisturbed one, and the server may not grow by 1 GiB."""
    expected, before = essence(neighbour, SHORT), neighbour.server.memory_bytes()
    done, answers, sizes = threading.Event(), [], [before]

    def keep_asking():
        while not done.wait(0.1):
            answers.append(essence(neighbour, SHORT))
            sizes.append(neighbour.server.memory_bytes())

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield answers
        finally:
            done.set()
    asking.result()
    assert [*answers, essence(neighbour, SHORT)] == [expected] * (len(answers) + 1)
    assert max(sizes) - before < 1 << 30


def case(hostile):
    """Requests that take seconds to validate are sent to one route, and to the others only in a long run."""
    is_slow = any(word in hostile.name for word in ("message", "objects", "such prompts", "2,048"))
    is_long = is_slow and (hostile.path, hostile.name) not in ALWAYS
    return pytest.param(
        hostile, id=f"{hostile.path} {hostile.name}", marks=pytest.mark.long if is_long else ()
    )


@pytest.mark.parametrize("hostile", [case(each) for each in hostile_requests(TINY_CONTEXT)])
def test_a_costly_request_gets_its_answer_and_leaves_a_neighbour_whole(engine, neighbour, hostile):
    with watched_by(neighbour):
        answer = engine.http.post(hostile.path, content=hostile.body(engine.model))
    assert answer.status_code in hostile.statuses, answer.text[:500]
    assert answer.is_success or len(answer.text) < 20_000


@pytest.mark.parametrize("path", ROUTES)
def test_no_field_of_any_size_gets_a_500_or_harms_a_neighbour(engine, neighbour, path):
    chance, (good, fields) = random.Random(path), ROUTES[path]

    def large():
        size, item = (
            int(10 ** chance.uniform(2, 4.5)),
            chance.choice([1, "a", {}, [], None, {"type": "text"}]),
        )
        return chance.choice([[item] * size, "a " * 30 * size, {str(key): item for key in range(size)}])

    with watched_by(neighbour):
        for field in fields.split():
            answer = engine.http.post(path, json=good | {field: large()})
            assert answer.status_code < 500, (field, answer.text[:500])


def sandboxes(engine):
    """The fork server's children. No other child of the replica's has its command line."""
    replica = engine.server.process
    (server,) = (child for child in replica.children() if child.cmdline() == replica.cmdline())
    return server.children()


def test_a_grammar_compiles_beside_a_neighbours_and_ends_when_its_client_leaves(engine, neighbour):
    address = urlsplit(engine.server.url)
    body = json.dumps({"prompt": "a", "structured_outputs": {"regex": "left" + HUGE_REGEX["regex"]}})
    headers = f"host: x\r\nx-api-key: ours\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        (compiling,) = eventually(lambda: sandboxes(engine))
        compiling.suspend()
        answer = neighbour.ask(COMPLETIONS, prompt="a", structured_outputs={"choice": ["left", "left"]})
        assert answer["choices"][0]["text"] == "left"
        assert compiling.rlimit(psutil.RLIMIT_CPU)[1] == 20
    compiling.resume()
    used_s = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while compiling.is_running():
            used_s = sum(compiling.cpu_times()[:2])
    assert used_s < 1


def test_each_grammar_gets_the_backend_that_it_needs_whatever_came_first(engine):
    """xgrammar has no `multipleOf`, and only xgrammar has structural tags."""
    schema = {"type": "integer", "minimum": 100, "maximum": 999, "multipleOf": 37}
    tag = json.dumps({"type": "structural_tag", "format": {"type": "const_string", "value": "tagged"}})
    for _ in range(2):
        choices = engine.ask(COMPLETIONS, prompt="a", n=8, structured_outputs={"json": schema})["choices"]
        assert {int(choice["text"]) % 37 for choice in choices} == {0}
        tagged = engine.ask(COMPLETIONS, prompt="a", structured_outputs={"structural_tag": tag})
        assert tagged["choices"][0]["text"] == "tagged"


def test_a_grammar_that_ends_nowhere_in_mid_stream_is_the_clients_error(engine):
    grammar = {"regex": r"[a-z]{40}[^\s\S]"}
    assert engine.post(COMPLETIONS, prompt="a", max_tokens=50, structured_outputs=grammar).status_code == 400
    with engine.stream(COMPLETIONS, prompt="a", max_tokens=50, structured_outputs=grammar) as events:
        *_, last = events
    assert (last["error"]["code"], last["error"]["param"]) == (400, "structured_outputs")


def test_many_choices_take_turns_and_leave_part_of_the_batch_to_a_neighbour(engine, neighbour):
    request = {"prompt": "a", "n": 64, "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
    running, tokens, widest = set(), [0] * 64, 0
    with engine.stream(COMPLETIONS, **request) as events:
        for number, event in enumerate(events):
            if not number:
                essence(neighbour, SHORT)
            for choice in event["choices"]:
                tokens[choice["index"]] += len(choice["token_ids"])
                (running.discard if choice["finish_reason"] else running.add)(choice["index"])
            widest = max(widest, len(running))
    assert tokens == [30] * 64
    assert 1 < widest <= 12
    with engine.stream(COMPLETIONS, **request | {"n": 12}) as events:  # Now that it has a neighbour.
        choices = [choice for event in events for choice in event["choices"]]
    before_any_end = itertools.takewhile(lambda choice: not choice["finish_reason"], choices)
    assert len({choice["index"] for choice in before_any_end}) == 4
    assert sum(len(choice["token_ids"]) for choice in choices) == 12 * 30


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES, RESPONSES])
def test_keys_share_no_cached_prefix(engine, neighbour, path):
    prompt = text(path, 100)
    request = {
        COMPLETIONS: {"prompt": prompt, "max_tokens": 1},
        RESPONSES: {"input": prompt, "max_output_tokens": 1},
    }.get(path, {"messages": [{"role": "user", "content": prompt}], "max_tokens": 1})

    def cached(endpoint, **more):
        usage = endpoint.ask(path, **request, **more)["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return bool(details.get("cached_tokens") or usage.get("cache_read_input_tokens"))

    assert [cached(engine), cached(engine), cached(neighbour), cached(neighbour)] == [False, True] * 2
    assert [cached(each, cache_salt="shared") for each in (engine, neighbour, engine)] == [False, False, True]


def test_a_refused_requests_text_is_not_logged(engine):
    tool = {"name": "canary", "input_schema": {"type": "object"}}
    for path, body in (
        (MESSAGES, {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "tools": [tool]}),
        (COMPLETIONS, {"prompt": "a", "stream": True, "structured_outputs": {"regex": "(canary"}}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "canary"}]}]}),
    ):
        odd = {"tool_choice": {"type": "tool", "name": "canary2"}} if path == MESSAGES else {}
        assert engine.post(path, **body, **odd).status_code == 400
    assert "canary" not in engine.server.log.read_text()
