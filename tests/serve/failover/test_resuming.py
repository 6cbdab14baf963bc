"""A stream that loses its replica goes on as if it had not: on both model runners, with speculation on."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.endpoint import eventually, plain_vllm
from tests.parity import plain_seeded_outcomes, seeded_requests
from tests.serve.failover.cutting import cutting
from tests.v2_on_cpu.environment import V2_ENV

pytestmark = pytest.mark.engine

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USAGE = {"stream_options": {"include_usage": True}}
PROMPT = {"prompt": "once upon a time", "temperature": 0, "max_tokens": 40, "ignore_eos": True}
QUESTION = {"messages": [{"role": "user", "content": "weather?"}], "temperature": 0, "max_tokens": 150}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
THOUGHT_AND_CALL = (
    r'<think>[a-z ]{12}</think>[a-z]{9}<tool_call>\{"name": "weather", "arguments": \{"city": "[a-z]{14}"\}\}'
    r"</tool_call>"
)


@pytest.fixture(scope="module")
def v2(chatty):
    with cutting(chatty | {"env": chatty["env"] | V2_ENV}) as endpoint:
        yield endpoint


def events(endpoint, path, cut=None, **request):
    headers = {"x-cut": str(cut)} if cut is not None else {}
    response = endpoint.http.post(path, json={"stream": True, **request}, headers=headers)
    assert response.status_code == 200, response.text
    if cut is not None:
        attempts = len(json.loads(logged(endpoint, response))["replicas"])
        assert attempts == len(str(cut).split(",")) + 1, "the stream ended before it was cut"
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)]


def logged(endpoint, response):
    line = rf'\{{"id":"{response.headers["x-request-id"]}".*\n'  # Whole: it may be being written.
    return eventually(lambda: re.search(line, endpoint.server.log.read_text()))[0]


def gathered(chunks):
    """What a client makes of the chunks. How they were divided does not matter."""
    assert not any("error" in chunk for chunk in chunks), chunks[-1]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    whole = {}

    def add(path, value):
        if isinstance(value, dict):
            for key, each in value.items():
                add((*path, value.get("index"), key), each)
        elif isinstance(value, list) and path[-1] in ("choices", "tool_calls"):
            for each in value:
                add(path, each)
        elif value is not None and path[-1] != "index":
            whole[path] = whole[path] + value if path in whole else value

    for chunk in chunks:
        add(("choices",), chunk["choices"])
    fields = {" ".join(str(part) for part in at if part is not None): value for at, value in whole.items()}
    return fields | {"usage": chunks[-1].get("usage")}


def assert_unchanged_by_cuts(endpoint, path, request, cuts):
    request = request | USAGE | {"return_token_ids": True}
    expected = gathered(events(endpoint, path, **request))
    for cut in cuts:
        assert gathered(events(endpoint, path, cut, **request)) == expected
    return expected


REPEATABLE = {
    "plain": {},
    "echo": {"echo": True},
    "penalties": {"frequency_penalty": 1.5, "presence_penalty": 1, "repetition_penalty": 1.3},
    "min_tokens": {"min_tokens": 25, "ignore_eos": False, "stop_token_ids": list(range(0, 255, 3))},
    "grammar": {"structured_outputs": {"regex": "[a-f]{11}-[0-9]{11}-[x-z]{11}"}, "ignore_eos": False},
    "prompts": {"prompt": ["one", "and another"]},
    "seeded": {"temperature": 1, "seed": 5, "n": 2},
}


@pytest.mark.parametrize("options", REPEATABLE.values(), ids=REPEATABLE)
def test_text_usage_and_ending_are_those_of_an_unbroken_stream(engine, options):
    assert_unchanged_by_cuts(engine, COMPLETIONS, PROMPT | options, [0, 5, "1,2,1,2"])


@pytest.mark.parametrize(
    ("runner", "count"), [("engine", 200), pytest.param("v2", 200, marks=pytest.mark.long)]
)
def test_a_seeded_stream_goes_on_with_plain_vllms_text(request, chatty, runner, count):
    ours = request.getfixturevalue(runner)
    with plain_vllm(chatty["model"], V2_ENV if runner == "v2" else ()) as plain:
        expected = plain_seeded_outcomes(plain, count)

    def resumed(asked):
        response = ours.http.post(COMPLETIONS, json={"stream": True, **asked}, headers={"x-cut": "1,1"})
        chunks = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE)]
        answer, attempts = gathered(chunks), len(json.loads(logged(ours, response))["replicas"])
        return [answer.get(f"choices {index} text", "") for index in range(asked.get("n", 1))], attempts

    with ThreadPoolExecutor(6) as pool:
        texts, attempts = zip(*pool.map(resumed, seeded_requests(count)), strict=True)
    assert list(texts) == [[text for _, text, _ in choices] for choices, _ in expected]
    assert sum(each > 1 for each in attempts) > 0.9 * count


@pytest.mark.long
@pytest.mark.parametrize("options", ["plain", "penalties", "grammar"])
def test_the_gpus_runner_resumes_too(v2, options):
    assert_unchanged_by_cuts(v2, COMPLETIONS, PROMPT | REPEATABLE[options] | {"max_tokens": 14}, [2])


@pytest.mark.parametrize(
    "option",
    [
        {"allowed_token_ids": [1] * 1025},
        {"stop_token_ids": list(range(129)), "min_tokens": 1},
        {"bad_words": ["a" * 1025]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_too_large_for_the_gpus_runner_is_refused_and_kills_no_engine(v2, option):
    answer = v2.post(COMPLETIONS, prompt="a", max_tokens=2, **option)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, next(iter(option)))
    assert v2.ask(COMPLETIONS, prompt="a", max_tokens=1)


def test_on_the_gpus_runner_slow_grammars_change_no_neighbours_text(v2):
    short = PROMPT | {"max_tokens": 12}
    slow = {"prompt": "a", "n": 2, "max_tokens": 12, "structured_outputs": {"regex": "(.*)*" * 150 + "x{99}"}}
    expected = v2.ask(COMPLETIONS, **short)["choices"]
    with v2.stream(COMPLETIONS, **slow) as chunks:
        assert v2.ask(COMPLETIONS, **short)["choices"] == expected
        assert {chunk["error"]["code"] for chunk in chunks if "error" in chunk} <= {400}


def test_a_stop_string_that_straddles_the_cut_still_stops(engine):
    letters = PROMPT | {"structured_outputs": {"regex": "[a-z]{40}"}, "ignore_eos": False}
    text = engine.ask(COMPLETIONS, **letters)["choices"][0]["text"]
    answer = assert_unchanged_by_cuts(engine, COMPLETIONS, letters | {"stop": text[4:24]}, range(1, 6))
    assert (answer["choices 0 text"], answer["choices 0 finish_reason"]) == (text[:4], "stop")


def test_a_thinking_budget_is_kept_beside_a_request_with_drafts(engine):
    (end,) = engine.ask("/tokenize", prompt="</think>")["tokens"]
    request = PROMPT | {"prompt": "why?<think>", "return_token_ids": True, "logit_bias": {end: -100}}
    alone = engine.ask(COMPLETIONS, **request)["choices"][0]["token_ids"]
    with ThreadPoolExecutor(3) as pool:
        budgets = pool.map(
            lambda n: engine.ask(COMPLETIONS, **request, thinking_token_budget=n), (None, 6, 9)
        )
        free, six, nine = (answer["choices"][0]["token_ids"] for answer in budgets)
    assert (free, six[:7], nine[:10]) == (alone, [*alone[:6], end], [*alone[:9], end])


def test_logprobs_go_on(engine):
    whole, resumed = (gathered(events(engine, COMPLETIONS, cut, **PROMPT, logprobs=2)) for cut in (None, 4))
    for field in ("tokens", "text_offset"):
        assert resumed[f"choices 0 logprobs {field}"] == whole[f"choices 0 logprobs {field}"]
    chances = "choices 0 logprobs token_logprobs"
    assert resumed[chances] == pytest.approx(whole[chances], abs=1e-3)


@pytest.mark.parametrize("n", [1, 3])
def test_a_sampled_stream_keeps_to_its_grammar_and_counts_each_token_once(engine, n):
    shape = "[a-f]{12}-[0-9]{12}"
    request = {"prompt": "id:", "n": n, "max_tokens": 40, "structured_outputs": {"regex": shape}}
    answer = gathered(events(engine, COMPLETIONS, "2,2", **request, **USAGE))
    assert all(re.fullmatch(shape, answer[f"choices {index} text"]) for index in range(n))
    assert answer["usage"]["completion_tokens"] == n * 26


@pytest.mark.parametrize(("temperature", "cut"), [(0, 1), (0, 8), (1, 4), (1, 18), (1, "3,6,6")])
def test_reasoning_and_a_tool_call_resume_from_anywhere(engine, temperature, cut):
    request = QUESTION | {"tools": TOOLS, "structured_outputs": {"regex": THOUGHT_AND_CALL}}
    less_than = engine.ask("/tokenize", prompt="<")["tokens"][0]  # So that it cannot spell a mark out.
    request |= {"temperature": temperature, "allowed_token_ids": [n for n in range(256) if n != less_than]}
    answer = gathered(events(engine, CHAT, cut, **request))
    call = "choices 0 delta tool_calls 0"
    assert re.fullmatch("[a-z ]{12}", answer["choices 0 delta reasoning"])
    assert re.fullmatch("[a-z]{9}", answer["choices 0 delta content"])
    assert re.fullmatch("chatcmpl-tool-[0-9a-f]+", answer[f"{call} id"])
    assert answer[f"{call} function name"] == "weather"
    assert re.fullmatch("[a-z]{14}", json.loads(answer[f"{call} function arguments"])["city"])
    assert answer["choices 0 finish_reason"] == "tool_calls"


def test_a_response_keeps_its_ids_and_its_numbering(engine):
    request = {"input": "weather?", "temperature": 0, "max_output_tokens": 40}
    whole, resumed = (events(engine, "/v1/responses", cut, **request) for cut in (None, "2,3"))
    assert [event["sequence_number"] for event in resumed] == list(range(len(resumed)))
    assert resumed[0]["response"]["id"] == resumed[-1]["response"]["id"]
    assert len({event["item_id"] for event in resumed if "item_id" in event}) == 1
    deltas = ["".join(event.get("delta", "") for event in each) for each in (whole, resumed)]
    assert deltas[0] == deltas[1] != ""
    assert resumed[-1]["response"]["usage"] == whole[-1]["response"]["usage"]


def test_an_anthropic_message_starts_once(engine):
    request = QUESTION | {"model": "chat", "max_tokens": 40}
    whole, resumed = (events(engine, "/v1/messages", cut, **request) for cut in (None, "2,3"))

    def essence(stream):
        frame = [event["type"] for event in stream if event["type"] != "content_block_delta"]
        said = "".join(event.get("delta", {}).get("thinking", "") for event in stream)
        return frame, said, stream[-2]

    assert essence(resumed) == essence(whole)
    assert essence(whole)[1]


def test_an_answer_that_is_not_streamed_is_made_again(engine):
    retried = engine.http.post(COMPLETIONS, json=PROMPT, headers={"x-cut": "0"})
    assert len(json.loads(logged(engine, retried))["replicas"]) == 2
    assert retried.json()["choices"] == engine.ask(COMPLETIONS, **PROMPT)["choices"]


def test_what_cannot_be_resumed_ends_with_an_error_and_not_in_silence(engine):
    request = {"stream": True, "echo": True, "logprobs": 1, **PROMPT}
    last = engine.http.post(COMPLETIONS, json=request, headers={"x-cut": "2"}).text.split("data: ")[-1]
    assert "could not be resumed: the prompt's logprobs" in json.loads(last)["error"]["message"]
