"""The endpoint with real models in float32: SmolLM2-360M drafted by 135M, and 135M drafted by noise."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest

from tests.endpoint import ONE_THREAD, eventually, plain_vllm, serving
from tests.models import MEDIUM, SMALL, build_random_drafter

pytestmark = pytest.mark.engine

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENGINE = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": "512M", "max_num_seqs": 4}
TOOLS = {"enable_auto_tool_choice": True, "tool_call_parser": "xlam"}
COUNTING = {"prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def says(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return str(build_random_drafter(tmp_path_factory.mktemp("noise")))


@pytest.fixture(scope="module")
def fleet(noise):
    shared = {"env": ONE_THREAD}
    with serving(
        {"name": "chat", "model": MEDIUM, "engine": ENGINE | TOOLS, "speculation": {"drafter": SMALL}}
        | shared,
        {"name": "org/misled", "model": SMALL, "engine": ENGINE, "speculation": {"drafter": noise}} | shared,
        flags=("--gateways", "2"),
    ) as endpoint:
        yield endpoint


@pytest.fixture
def ours(fleet):
    fleet.set_k(4)
    return fleet


@pytest.fixture(scope="module")
def plain():
    with plain_vllm(MEDIUM, max_model_len=1024) as endpoint:
        yield endpoint


@pytest.fixture
def client(ours):
    return openai.OpenAI(base_url=f"{ours.server.url}/v1", api_key="none", max_retries=0)


def essence(answer):
    choice = answer["choices"][0]
    usage = {key: count for key, count in answer["usage"].items() if count is not None}
    return choice.get("text") or choice["message"]["content"], choice["finish_reason"], usage


def specfleet(ours, *words):
    command = [sys.executable, "-m", "cluster", *words]
    url = [ours.server.url] if words[0] == "bench" else ["--url", ours.server.url]
    return subprocess.run([*command, *url], capture_output=True, text=True)


def test_adaptive_k_settles_above_zero_for_one_easy_stream(fleet):
    fleet.set_k("adaptive")
    fleet.ask(COMPLETIONS, **COUNTING, max_tokens=150)
    state = fleet.speculation()
    assert state["k"] > 0
    assert state["tokens_per_s"][str(state["k"])] > state["tokens_per_s"]["0"]
    assert state["estimated_gain"] is None or state["estimated_gain"] > 1  # K=0 may not have been timed yet.
    assert state["accepted_length"] > 2


def test_k_holds_steady_while_prefills_trickle_in(fleet):
    """Counted in steps, so that the machine's speed does not matter."""
    fleet.set_k("adaptive")
    three = COUNTING | {"prompt": [COUNTING["prompt"]] * 3, "max_tokens": 600}
    with fleet.counting() as counts, fleet.stream(COMPLETIONS, **three) as steady:
        next(steady)
        for note in range(6):
            fleet.ask(COMPLETIONS, prompt=f"Note {note}: buy milk", max_tokens=1, temperature=0)
    accepted = sum(counts["accepted_tokens"]) + counts["lookup_accepted_tokens"]
    assert 0 < accepted < 3 * (600 - sum(counts["steps_by_k"])), "the prefills waited for the streams to end"
    assert counts["steps_by_k"][0] < sum(counts["steps_by_k"]) / 2


def test_a_random_drafter_gives_the_right_text_is_turned_off_and_is_named(fleet, noise):
    misled, request = fleet.named("org/misled"), {**COUNTING, "max_tokens": 120}
    with misled.counting() as counts:
        answer = misled.ask(COMPLETIONS, **request)
    assert sum(counts["drafted_tokens"]) > 0
    assert counts["steps_by_k"][0] > 0.7 * sum(counts["steps_by_k"])
    assert misled.speculation()["k"] == 0
    assert noise in misled.replica()["warnings"][0]
    eventually(lambda: noise in fleet.server.log.read_text())
    misled.set_k(0)
    assert essence(misled.ask(COMPLETIONS, **request)) == essence(answer)


@pytest.mark.parametrize("k", [3, "adaptive"])
def test_greedy_chat_is_plain_vllms(ours, plain, k):
    ours.set_k(k)
    for question in ("What is the capital of France?", "Write a Python function that adds two numbers."):
        request = {"messages": says(question), "temperature": 0, "max_tokens": 24}
        assert essence(ours.ask(CHAT, **request)) == essence(plain.ask(CHAT, **request))


@pytest.mark.long
def test_k_jumps_mid_stream_and_acceptance_returns(ours, plain):
    request = {**COUNTING, "max_tokens": 185}
    jumps, text, tokens = [(16, 3), (32, 0), (145, 7)], "", 0
    ours.set_k(7)
    with ours.stream(COMPLETIONS, **request, return_token_ids=True) as chunks:
        for chunk in chunks:
            text += chunk["choices"][0]["text"]
            tokens += len(chunk["choices"][0]["token_ids"])
            if jumps and tokens >= jumps[0][0]:
                ours.set_k(jumps.pop(0)[1])
                before = ours.speculation()
    after = ours.speculation()
    assert text == plain.ask(COMPLETIONS, **request)["choices"][0]["text"]
    drafted, accepted = (sum(after[key]) - sum(before[key]) for key in ("drafted_tokens", "accepted_tokens"))
    assert after["steps_by_k"][0] >= 100
    assert accepted > 0.8 * drafted > 0


@pytest.mark.parametrize(
    "ending", [{"stop": ["9"]}, {"stop": [", 10"]}, {"max_tokens": 4}, {"max_tokens": 7}]
)
def test_an_ending_inside_an_accepted_run_is_as_without_speculation(ours, plain, ending):
    ours.set_k(7)
    request = {**COUNTING, "max_tokens": 30, **ending}
    expected = essence(plain.ask(COMPLETIONS, **request))
    assert essence(ours.ask(COMPLETIONS, **request)) == expected
    with ours.stream(COMPLETIONS, **request, stream_options={"include_usage": True}) as stream:
        *chunks, last = stream
    choices = [chunk["choices"][0] for chunk in chunks]
    assert (
        "".join(choice["text"] for choice in choices),
        choices[-1]["finish_reason"],
        last["usage"],
    ) == expected


def test_a_seeded_request_gets_plain_vllms_text(ours, plain):
    request = {
        "messages": says("Tell me a story."),
        "seed": 11,
        "temperature": 1,
        "top_k": 40,
        "max_tokens": 16,
    }
    assert essence(ours.ask(CHAT, **request)) == essence(plain.ask(CHAT, **request))


def test_logprobs_are_plain_vllms(ours, plain):
    got, expected = (
        e.ask(COMPLETIONS, **COUNTING, max_tokens=9, logprobs=2)["choices"][0] for e in (ours, plain)
    )
    assert got["logprobs"]["tokens"] == expected["logprobs"]["tokens"]
    for mine, theirs in zip(
        got["logprobs"]["top_logprobs"], expected["logprobs"]["top_logprobs"], strict=True
    ):
        assert mine == pytest.approx(theirs, abs=1e-3)


def test_a_cached_prompt_is_drafted_as_well_as_the_first_time(ours):
    request = {"prompt": "".join(f"{n}, " for n in range(100, 160)), "temperature": 0, "max_tokens": 20}
    hits = ours.metric("vllm:prefix_cache_hits_total")
    with ours.counting() as first:
        ours.ask(COMPLETIONS, **request)
    with ours.counting() as second:
        ours.ask(COMPLETIONS, **request)
    assert ours.metric("vllm:prefix_cache_hits_total") >= hits + 256
    assert second["accepted_tokens"] == first["accepted_tokens"]
    assert sum(first["accepted_tokens"]) > 10


def test_the_openai_client_streams_with_usage(client):
    options = {"max_tokens": 20, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(model="chat", messages=says("Count to twenty."), **options)
    assert sum(bool(chunk.choices[0].delta.content) for chunk in chunks) >= 4
    assert last.usage.completion_tokens == 20


def test_the_openai_client_reaches_the_other_routes(client, ours):
    assert [model.id for model in client.models.list()] == ["chat", "org/misled"]
    assert client.models.retrieve("chat").root == MEDIUM
    assert len(client.completions.create(model="chat", prompt="Once", n=3, max_tokens=4).choices) == 3
    asked = {
        "model": "chat",
        "input": "What is the capital of France?",
        "temperature": 0,
        "max_output_tokens": 16,
    }
    assert "Paris" in client.responses.create(**asked).output_text
    events = client.responses.create(**asked, stream=True)
    assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")
    tokens = ours.ask("/tokenize", prompt="Hello there")["tokens"]
    assert ours.ask("/detokenize", tokens=tokens)["prompt"] == "Hello there"


def test_the_anthropic_client_works(ours):
    client = anthropic.Anthropic(base_url=ours.server.url, api_key="none", max_retries=0)
    asked = {"model": "chat", "messages": says("What is the capital of France?")}
    greedy = {"max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = client.messages.create(**asked, **greedy)
    with client.messages.stream(**asked, **greedy) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    assert "Paris" in whole.content[0].text
    assert client.messages.count_tokens(**asked).input_tokens == whole.usage.input_tokens
    with pytest.raises(anthropic.NotFoundError):
        client.messages.create(**asked | {"model": "other"}, max_tokens=1)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_tool_call_is_the_same_streamed_or_whole(client, choice):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    asked = {"model": "chat", "messages": says("Weather in Paris?"), "tools": tools, "tool_choice": choice}
    asked |= {"temperature": 0, "max_tokens": 60}
    call = client.chat.completions.create(**asked).choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    pieces = [c.function.arguments or "" for delta in deltas for c in delta.tool_calls or () if c.index == 0]
    assert json.loads("".join(pieces)) == {"city": "Paris"}


def test_json_schemas_hold_beside_plain_requests(ours, plain):
    shape = {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}}
    base = {"messages": says("Name a city, in JSON."), "max_tokens": 24}
    requests = [
        base | {"temperature": 0},
        base | shape | {"temperature": 0},
        base | shape | {"temperature": 0.8},
    ]
    with ThreadPoolExecutor() as pool:
        free, *shaped = pool.map(lambda request: essence(ours.ask(CHAT, **request)), requests)
    assert free == essence(plain.ask(CHAT, **requests[0]))
    assert any(finish == "stop" for _, finish, _ in shaped)
    for content, finish, _ in shaped:
        assert finish == "length" or json.loads(content)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("option", [{}, {"min_p": 0.2}, {"logit_bias": {"28": 3, "30": -100}}])
def test_a_seeded_chat_is_plain_vllms(ours, plain, option):
    request = {"messages": says("Hi"), "temperature": 1, "seed": 4, "max_tokens": 16, **option}
    assert essence(ours.ask(CHAT, **request)) == essence(plain.ask(CHAT, **request))


def test_errors_are_the_ones_the_client_expects(client):
    with pytest.raises(openai.NotFoundError, match="chat, org/misled"):
        client.chat.completions.create(model="other", messages=says("Hi"))
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(model="chat", messages=says("Hi"), temperature=-1)


def test_a_request_and_an_answer_of_many_megabytes_get_through(ours):
    megabytes = "x" * (6 << 20)
    answer = ours.ask("/v1/responses", input="Hi", max_output_tokens=1, user=megabytes)
    assert answer["user"] == megabytes


def send_and_stay(ours, **body):
    address, content = urlsplit(ours.server.url), json.dumps({"model": ours.model, **body})
    connection = socket.create_connection((address.hostname, address.port))
    headers = f"host: x\r\ncontent-type: application/json\r\ncontent-length: {len(content)}"
    connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine_whether_queued_or_running(ours, stream):

    def load_is(running, waiting):
        traffic = ours.replica()["traffic"]
        return (traffic["running"], traffic["waiting"]) == (running, waiting)

    endless = {**COUNTING, "max_tokens": 1000, "ignore_eos": True, "stream": stream}
    running = [send_and_stay(ours, **endless) for _ in range(ENGINE["max_num_seqs"])]
    eventually(lambda: load_is(4, 0))
    with send_and_stay(ours, **endless):
        eventually(lambda: load_is(4, 1))
    eventually(lambda: load_is(4, 0), 10)
    for connection in running:
        connection.close()
    eventually(lambda: load_is(0, 0) and ours.replica()["traffic"]["kv_use"] == 0, 10)


def test_metrics_go_by_model_and_replica(ours):
    ours.ask(COMPLETIONS, **COUNTING, max_tokens=12)
    replica = ours.replica()
    samples = [sample for sample in ours.samples() if sample.labels.get("replica") == replica["replica"]]
    assert {sample.name for sample in samples} >= {
        "specfleet_accepted_length",
        "specfleet_predicted_gain",
        "vllm:time_to_first_token_seconds_bucket",
        "vllm:request_time_per_output_token_seconds_bucket",
        "vllm:num_requests_waiting",
        "vllm:kv_cache_usage_perc",
    }
    assert ours.metric("specfleet_k") == 4
    by_position = [sample.value for sample in samples if sample.name == "specfleet_accepted_tokens_total"]
    assert by_position == replica["speculation"]["accepted_tokens"]
    assert ours.metric("specfleet_drafted_tokens_total") >= sum(by_position) > 0
    assert replica["traffic"]["time_to_first_token_s"] > 0


def test_k_and_status_commands_steer_one_model(ours):
    ours.named("org/misled").set_k("adaptive")
    assert specfleet(ours, "k", "chat", "off").stdout == "chat: speculation is off\n"
    chat, misled = json.loads(specfleet(ours, "status", "--json").stdout)["models"]
    assert (chat["k"], chat["replicas"][0]["speculation"]["k"], misled["k"]) == (0, 0, "adaptive")
    assert "K pinned at 0" in specfleet(ours, "status").stdout
    for words, cause in (
        (("chat", "8"), "max_k"),
        (("3",), "which `model`"),
        (("nobody", "3"), "does not exist"),
    ):
        refused = specfleet(ours, "k", *words)
        assert refused.returncode == 2
        assert cause in refused.stderr


def test_bench_counts_what_the_engine_counts(ours, tmp_path):
    before = ours.metric("vllm:request_generation_tokens_sum")
    options = (
        "--model",
        "chat",
        "--concurrency",
        "2",
        "--requests",
        "2",
        "--max-tokens",
        "10",
        "--repeats",
        "1",
    )
    done = specfleet(ours, "bench", *options, "--json", "--plot", str(tmp_path / "plot.png"))
    (measured,) = json.loads(done.stdout)["measurements"]
    assert (measured["figures"]["requests"], measured["figures"]["failures"]) == (2, 0)
    assert ours.metric("vllm:request_generation_tokens_sum") == before + 20
    assert len(measured["acceptance"]) == 4
    assert {k for _, k in measured["k_over_time"]} == {4}
    assert (tmp_path / "plot.png").stat().st_size > 1000
