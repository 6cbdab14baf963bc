"""Malformed and extreme requests, against the real gateway and a real engine."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve.gateway.request_fields import MODEL_ROUTES

pytestmark = pytest.mark.engine

MESSAGES = [{"role": "user", "content": "hi"}]
SAMPLING = """temperature top_p top_k n seed stop stop_token_ids min_tokens frequency_penalty
    logprobs prompt_logprobs logit_bias allowed_token_ids bad_words structured_outputs
    truncate_prompt_tokens stream stream_options echo cache_salt kv_transfer_params vllm_xargs use_beam_search
    max_tokens request_id model repetition_penalty response_format priority"""
ROUTES = {
    "/v1/completions": ({"prompt": "hi", "max_tokens": 2}, f"prompt suffix prompt_embeds {SAMPLING}"),
    "/v1/chat/completions": (
        {"messages": MESSAGES, "max_tokens": 2},
        f"messages tools tool_choice top_logprobs chat_template chat_template_kwargs documents {SAMPLING}",
    ),
    "/v1/responses": (
        {"input": "hi", "max_output_tokens": 2},
        "input instructions tools text reasoning previous_response_id background include top_logprobs stream",
    ),
    "/v1/messages": (
        {"model": "chat", "messages": MESSAGES, "max_tokens": 2},
        "messages system tools tool_choice stop_sequences top_k temperature max_tokens stream",
    ),
    "/v1/messages/count_tokens": (
        {"model": "chat", "messages": MESSAGES},
        "messages system tools tool_choice",
    ),
    "/v1/chat/completions/batch": (
        {"messages": [MESSAGES, MESSAGES], "max_tokens": 2},
        "messages n temperature stop max_tokens response_format",
    ),
    "/generative_scoring": (
        {"query": "hi", "items": ["a"], "label_token_ids": [5, 6]},
        "query items label_token_ids apply_softmax",
    ),
    "/invocations": ({"prompt": "hi", "max_tokens": 2}, "prompt messages input query documents"),
    "/tokenize": ({"prompt": "hi"}, "prompt messages add_special_tokens"),
    "/detokenize": ({"tokens": [1]}, "tokens"),
}
NEED_A_SPECIAL_MODEL = ("/cohere/v2/chat", "/v1/systemone")
EXTREMES = [0, -1, 2, 257, 2**31, 2**63, 10**30, -(2**63), 1e-30, 1e308, 0.5, "", "\0", "\ud800", "("]
KEYS = [
    "role",
    "content",
    "type",
    "text",
    "regex",
    "json",
    "choice",
    "grammar",
    "function",
    "name",
    "5",
    "-1",
]
WORDS = ["user", "tool", "text", "image_url", "function", "json_schema", "json_object", "required", "x" * 999]
VALUES = st.recursive(
    st.sampled_from([*EXTREMES, *WORDS, None, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)
CHECKS = list(HealthCheck)


def test_every_route_is_tried():
    """`tests/serve/company` tries the routes of models that embed or score."""
    pooling = {path for path in MODEL_ROUTES if re.search("embed|pooling|classify|score|rerank", path)}
    assert set(ROUTES) == set(MODEL_ROUTES) - pooling - set(NEED_A_SPECIAL_MODEL)


def drawn(strategy, count):
    """Seeded examples. They are sent together, since an engine answers many as fast as one."""
    examples = []

    @settings(
        derandomize=True, database=None, deadline=None, max_examples=count, suppress_health_check=CHECKS
    )
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples


def assert_answered_or_refused(engine, path, bodies):
    def fault(body):
        answer = engine.http.post(path, content=body)
        if answer.status_code == 200:
            is_fine = '"code":500' not in answer.text.replace(" ", "")
        else:
            is_fine = 400 <= answer.status_code < 500 and answer.json()["error"]["message"]
        return None if is_fine else f"{body!s:.200} got {answer.status_code} {answer.text[-200:]}"

    with ThreadPoolExecutor(12) as pool:
        faults = list(filter(None, pool.map(fault, bodies)))
    assert not faults, "\n".join(faults[:40])
    assert engine.http.post(path, json=ROUTES[path][0]).status_code == 200


@pytest.mark.parametrize("path", ROUTES)
def test_no_extreme_value_of_any_field_gets_a_500(engine, path):
    good, fields = ROUTES[path]
    values = (*EXTREMES, [-1], [2**63], [""], [[]], {"-1": 1})
    changes = [{field: value} for field in fields.split() for value in values]
    assert_answered_or_refused(engine, path, [json.dumps(good | each) for each in changes])


@pytest.mark.parametrize("path", ROUTES)
def test_no_mixture_of_odd_fields_gets_a_500(engine, path):
    good, fields = ROUTES[path]
    changes = drawn(st.dictionaries(st.sampled_from(fields.split()), VALUES, min_size=1, max_size=2), 100)
    assert_answered_or_refused(engine, path, [json.dumps(good | each) for each in changes])


@pytest.mark.parametrize("path", ROUTES)
def test_no_damaged_body_gets_a_500(engine, path):
    body = json.dumps(ROUTES[path][0]).encode()
    damage = drawn(st.tuples(st.integers(0, len(body)), st.integers(1, 4), st.binary(max_size=4)), 30)
    assert_answered_or_refused(engine, path, [body[:at] + new + body[at + cut :] for at, cut, new in damage])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n": 257}, "from 1 to 256"),
        ({"n": 256, "prompt": ["a"] * 9}, "limit of 2048"),
        ({"stop": ["a"] * 65}, "64 stop strings"),
        ({"request_id": "a" * 1025}, "1024 characters"),
        ({"bad_words": ["a" * 20_000]}, "16 KiB"),
        ({"prompt": "a" * (1 + (1 << 20)), "truncate_prompt_tokens": 9}, "1,048,576 bytes"),
        ({"prompt": "\U0001f600" * (1 + (1 << 18)), "truncate_prompt_tokens": 9}, "1,048,576 bytes"),
        ({"prompt": "a" * 250, "max_tokens": 1, "n": 256, "prompt_logprobs": 20}, "1,048,576 log prob"),
        ({"prompt": "a" * 300}, "256"),
        ({"vllm_xargs": {"specfleet_generated": 5}}, "reserved"),
    ],
)
def test_a_limit_is_stated(engine, changes, cause):
    answer = engine.post("/v1/completions", **{"prompt": "hi"} | changes)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]["message"]


def test_an_agents_many_stop_strings_are_within_the_limit(engine):
    assert engine.ask("/v1/completions", prompt="hi", max_tokens=2, stop=[f"<{n}>" for n in range(64)])
