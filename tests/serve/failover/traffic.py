"""Mixed greedy requests, sent while something is done to the fleet."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.parity import text

CANARY = "canaryprompt"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
LONG = {"max_tokens": 200, "ignore_eos": True}
TOLD = []
"""The prompt and completion tokens in each answer that `essence` has read."""


def mixed_requests():
    for seed in range(4):
        prompt, common = f"{CANARY} {text(seed, 12)}", {"temperature": 0, "max_tokens": 20}
        chat = common | {"messages": [{"role": "user", "content": prompt}]}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        yield COMPLETIONS, common | {"prompt": prompt}
        yield COMPLETIONS, common | stream | {"prompt": prompt, "frequency_penalty": 1, "stop": ["e", "Q"]}
        yield CHAT, chat
        yield CHAT, chat | stream | {"structured_outputs": {"regex": "[a-z]{8}-[0-9]{8}"}}


def long_streams(count):
    options = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}} | LONG
    return [(COMPLETIONS, options | {"prompt": f"{CANARY} {text(seed, 9)}"}) for seed in range(count)]


def essence(endpoint, request, on_tokens=lambda: None):
    """The ids, text, ending and usage. It fails on any error."""
    path, body = request
    with endpoint.http.stream("POST", path, json=body | {"return_token_ids": True}) as response:
        assert response.status_code == 200, response.read()
        chunks = []
        for line in response.iter_lines():
            if (data := line.removeprefix("data: ")).startswith("{"):
                chunks.append(json.loads(data))
                assert "error" not in chunks[-1], chunks[-1]
                on_tokens()
    assert len({chunk["id"] for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    parts = [choice.get("delta") or choice.get("message") or choice for choice in choices]
    TOLD.append(usage := [chunks[-1]["usage"][key] for key in ("prompt_tokens", "completion_tokens")])
    return (
        [token for choice in choices for token in choice.get("token_ids") or ()],
        "".join(part.get(key) or "" for part in parts for key in ("reasoning", "content", "text")),
        choices[-1]["finish_reason"],
        usage,
    )


@contextlib.contextmanager
def amid(endpoint, requests):
    """Enters once all of the streams have begun. The list then gets their essences."""
    begun, answers = [threading.Event() for _ in requests], []
    with ThreadPoolExecutor(len(requests)) as pool:
        asking = [
            pool.submit(essence, endpoint, each, e.set) for each, e in zip(requests, begun, strict=True)
        ]
        for future, event in zip(asking, begun, strict=True):
            future.add_done_callback(lambda _, event=event: event.set())
            event.wait()
        yield answers
    answers += [each.result() for each in asking]


@contextlib.contextmanager
def steady(endpoint, at_least):
    """Two clients, whose every answer must be the undisturbed one. Yields a list of those so far."""
    requests = list(mixed_requests())
    expected = [essence(endpoint, request) for request in requests]
    done, answered = threading.Event(), []

    def client(first):
        for number in itertools.count(first):
            answered.append(answer := essence(endpoint, requests[number % len(requests)]))
            assert answer == expected[number % len(requests)]
            if done.wait(1.5) and len(answered) >= at_least:
                return

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(client, first) for first in (0, 7)]
        try:
            yield answered
        except BaseException:
            at_least = 0
            raise
        finally:
            done.set()
    for each in clients:
        each.result()
